"""Builder functions for the operators of the domain `ai.ort_ops`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ort_ops.ops.elementwise_mul import elementwise_mul as elementwise_mul
    from ort_ops.ops.modified_huber_loss import modified_huber_loss as modified_huber_loss
    from ort_ops.ops.sequence_expand import sequence_expand as sequence_expand
    from ort_ops.ops.sequence_pool import sequence_pool as sequence_pool
    from ort_ops.ops.sequence_repeat import sequence_repeat as sequence_repeat
    from ort_ops.ops.sequence_softmax import sequence_softmax as sequence_softmax
    from ort_ops.ops.smooth_l1_loss import smooth_l1_loss as smooth_l1_loss

# Importing an operator's file registers it, and what the file lists in `__all__` becomes public here.
_modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
_public = {name: getattr(module, name) for module in _modules for name in getattr(module, "__all__", ())}
globals().update(_public)
__all__ = sorted(_public)
