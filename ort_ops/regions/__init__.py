"""Turns element-wise operators, views and reductions into loops, and groups those into generated kernels."""
