"""What kernels compute: one module for each operator."""
