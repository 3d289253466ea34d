"""Schedule templates for CPUs."""
