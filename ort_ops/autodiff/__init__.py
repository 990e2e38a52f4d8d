"""Reverse-mode differentiation, for graphs inside a builder."""

from ort_ops.autodiff import rules  # noqa: F401  (importing registers them)
