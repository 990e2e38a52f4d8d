"""Losses, for the option `loss`."""

from ort_ops.step.losses.basic import L1, MSE, BinaryCrossEntropy, CrossEntropy, ModifiedHuber, SmoothL1
from ort_ops.step.losses.ctc import CTC
from ort_ops.step.losses.custom import Custom
from ort_ops.step.losses.language import DPO, Contrastive, NextToken
from ort_ops.step.losses.masks import Dice, Focal, IoU
from ort_ops.step.losses.soft import Distillation, SoftCrossEntropy

__all__ = [
    "CTC",
    "DPO",
    "L1",
    "MSE",
    "BinaryCrossEntropy",
    "Contrastive",
    "CrossEntropy",
    "Custom",
    "Dice",
    "Distillation",
    "Focal",
    "IoU",
    "ModifiedHuber",
    "NextToken",
    "SmoothL1",
    "SoftCrossEntropy",
]
