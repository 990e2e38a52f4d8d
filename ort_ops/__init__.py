"""Train ONNX models on stock ONNX Runtime."""

import importlib
from types import ModuleType

from ort_ops import losses, ops, optim, testing
from ort_ops.api import fuse, grad, lower
from ort_ops.errors import Error
from ort_ops.graph.builder import Builder
from ort_ops.graph.offsets import offsets
from ort_ops.graph.ragged.tensor import Ragged
from ort_ops.graph.registry import rule
from ort_ops.passes.lora import LoRA
from ort_ops.runtime.libraries import library_path, register
from ort_ops.runtime.session import session
from ort_ops.training.api import add_head, training_model
from ort_ops.training.data.data_file import DataFile
from ort_ops.training.trainer import Trainer

__all__ = [
    "Builder",
    "DataFile",
    "Error",
    "LoRA",
    "Ragged",
    "Trainer",
    "add_head",
    "fuse",
    "grad",
    "library_path",
    "losses",
    "lower",
    "offsets",
    "ops",
    "optim",
    "register",
    "rule",
    "session",
    "testing",
    "training_model",
]


def __getattr__(name: str) -> ModuleType:
    if name == "torch":  # imported on first use, since PyTorch is optional and slow to load
        return importlib.import_module("ort_ops.torch")
    raise AttributeError(f"module 'ort_ops' has no attribute {name!r}")
