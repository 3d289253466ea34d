"""The libraries to compare with, benchmarks, and examinations of devices."""
