"""Checks for any model: its gradients against finite differences, and the back ends against each other."""

from ort_ops.testing.backends import check_backends
from ort_ops.testing.gradients import check_gradients
from ort_ops.testing.running import Mismatch

__all__ = ["Mismatch", "check_backends", "check_gradients"]
