"""Shapes on both sides of each kernel's block sizes and switches, for tests/test_threshold_kernels.py."""
