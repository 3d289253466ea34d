"""Options, and the files that list workloads."""
