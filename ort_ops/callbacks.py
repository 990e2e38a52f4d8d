"""What `fit` can call as it goes, for its keyword `callbacks`."""

from ort_ops.trainer.callbacks import Callback, ReduceOnPlateau, TensorBoard
from ort_ops.trainer.sampling import Sample

__all__ = ["Callback", "ReduceOnPlateau", "Sample", "TensorBoard"]
