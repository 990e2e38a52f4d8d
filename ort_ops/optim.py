"""Optimisers, for the option `optimizer`."""

from ort_ops.ir.idioms import zeros_like
from ort_ops.step.optimisers.chain import chain
from ort_ops.step.optimisers.gradients import Accumulate, ClipByGlobalNorm
from ort_ops.step.optimisers.rules import SGD, Adam, AdamW
from ort_ops.step.optimisers.schedules import Cosine, Linear, Warmup
from ort_ops.step.optimisers.transform import State, Transform, lerp, sign

__all__ = [
    "SGD",
    "Accumulate",
    "Adam",
    "AdamW",
    "ClipByGlobalNorm",
    "Cosine",
    "Linear",
    "State",
    "Transform",
    "Warmup",
    "chain",
    "lerp",
    "sign",
    "zeros_like",
]
