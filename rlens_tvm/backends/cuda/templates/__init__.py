"""Schedule templates for GPUs."""
