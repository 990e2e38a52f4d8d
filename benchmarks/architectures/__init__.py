"""The models of the training-step benchmark, in PyTorch and as it exports them."""

from benchmarks.architectures import signals, tables, text, vision

MODELS = text.CASES | vision.CASES | signals.CASES | tables.CASES
