"""NVIDIA GPUs, through NVRTC."""
