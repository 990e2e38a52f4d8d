"""Optimisers, for the option `optimizer`."""

from ort_ops.ir.idioms import zeros_like
from ort_ops.step.optimisers.average import MovingAverage
from ort_ops.step.optimisers.chain import chain
from ort_ops.step.optimisers.gradients import Accumulate, ClipByGlobalNorm
from ort_ops.step.optimisers.rules import SGD, Adam, AdamW
from ort_ops.step.optimisers.schedules import Cosine, Linear, Rates, Warmup
from ort_ops.step.optimisers.transform import State, Transform, lerp, sign
from ort_ops.step.optimisers.transforms import Adafactor, Lion, Muon, RMSprop

__all__ = [
    "SGD",
    "Accumulate",
    "Adafactor",
    "Adam",
    "AdamW",
    "ClipByGlobalNorm",
    "Cosine",
    "Linear",
    "Lion",
    "MovingAverage",
    "Muon",
    "RMSprop",
    "Rates",
    "State",
    "Transform",
    "Warmup",
    "chain",
    "lerp",
    "sign",
    "zeros_like",
]
