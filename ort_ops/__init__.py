"""Train ONNX models on stock ONNX Runtime."""

from ort_ops import ops
from ort_ops.api import grad, lower
from ort_ops.errors import Error
from ort_ops.graph.builder import Builder
from ort_ops.graph.offsets import offsets
from ort_ops.graph.registry import rule
from ort_ops.runtime.libraries import library_path, register
from ort_ops.runtime.session import session

__all__ = ["Builder", "Error", "grad", "library_path", "lower", "offsets", "ops", "register", "rule", "session"]
