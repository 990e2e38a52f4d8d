"""Makes regions ready to run: programs on the CPU, and compiled kernels on CUDA."""
