"""CUDA candidates that travel to a GPU as one file, and what comes back."""
