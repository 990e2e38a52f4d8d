"""Train ONNX models on stock ONNX Runtime."""

from ort_ops import losses, ops, optim
from ort_ops.api import grad, lower
from ort_ops.errors import Error
from ort_ops.graph.builder import Builder
from ort_ops.graph.offsets import offsets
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
    "Trainer",
    "add_head",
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
    "training_model",
]
