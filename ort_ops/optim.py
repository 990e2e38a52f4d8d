"""Optimisers, for the option `optimizer`."""

from ort_ops.training.optim import SGD, Accumulate, Adam, AdamW, ClipByGlobalNorm, Cosine, Linear, Warmup, chain

__all__ = ["SGD", "Accumulate", "Adam", "AdamW", "ClipByGlobalNorm", "Cosine", "Linear", "Warmup", "chain"]
