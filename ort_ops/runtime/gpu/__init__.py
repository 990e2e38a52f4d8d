"""Steps on an NVIDIA GPU: memory, uploads, and CUDA graphs."""
