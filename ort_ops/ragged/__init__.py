"""Ragged tensors: rows, and a vector of offsets for each level of nesting."""
