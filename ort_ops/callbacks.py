"""What `fit` can call as it goes, for its keyword `callbacks`."""

from ort_ops.trainer.callbacks import Callback, ReduceOnPlateau, TensorBoard

__all__ = ["Callback", "ReduceOnPlateau", "TensorBoard"]
