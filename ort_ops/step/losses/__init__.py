"""The losses, and their names."""

from typing import Any

from ort_ops.errors import InputError, nearest
from ort_ops.step.losses.base import Loss
from ort_ops.step.losses.basic import L1, MSE, BinaryCrossEntropy, CrossEntropy, ModifiedHuber, SmoothL1
from ort_ops.step.losses.ctc import CTC
from ort_ops.step.losses.custom import Custom
from ort_ops.step.losses.language import DPO, Contrastive, NextToken
from ort_ops.step.losses.masks import Dice, Focal, IoU
from ort_ops.step.losses.soft import Distillation, SoftCrossEntropy

NAMED: dict[str, type[Loss]] = {
    "smooth_l1": SmoothL1,
    "modified_huber": ModifiedHuber,
    "mse": MSE,
    "l1": L1,
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
    "soft_cross_entropy": SoftCrossEntropy,
    "distillation": Distillation,
    "focal": Focal,
    "dice": Dice,
    "iou": IoU,
    "ctc": CTC,
    "next_token": NextToken,
    "dpo": DPO,
    "contrastive": Contrastive,
}


def resolve(loss: Any) -> Loss:
    """What the option `loss` stands for."""
    if loss is None:
        return Custom(lambda output: output, target=None)
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str):
        if loss not in NAMED:
            raise InputError(f"There is no loss {loss!r}. {nearest(loss, NAMED)}")
        return NAMED[loss]()
    if isinstance(loss, type):
        raise InputError(f"`loss` is the class {loss.__name__}, but needs an instance: add ().")
    if callable(loss):
        return Custom(loss)
    raise InputError(f"`loss` is {loss!r}, but must be a name, an object from ort_ops.losses, a function or None.")
