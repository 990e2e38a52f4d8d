"""Losses, for the option `loss`."""

from ort_ops.step.losses import L1, MSE, BinaryCrossEntropy, CrossEntropy, Custom, ModifiedHuber, SmoothL1

__all__ = ["L1", "MSE", "BinaryCrossEntropy", "CrossEntropy", "Custom", "ModifiedHuber", "SmoothL1"]
