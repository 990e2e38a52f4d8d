"""Builder functions for the operators of the domain `ai.ort_ops`."""

import importlib
import pkgutil

from ort_ops.ops.elementwise_mul import elementwise_mul
from ort_ops.ops.modified_huber_loss import modified_huber_loss
from ort_ops.ops.sequence_expand import sequence_expand
from ort_ops.ops.smooth_l1_loss import smooth_l1_loss

__all__ = ["elementwise_mul", "modified_huber_loss", "sequence_expand", "smooth_l1_loss"]

for _module in pkgutil.iter_modules(__path__):  # importing an operator's file registers it
    importlib.import_module(f"{__name__}.{_module.name}")
