"""Shapes on both sides of each kernel's block sizes and switches, for tests/kernels/test_thresholds.py."""
