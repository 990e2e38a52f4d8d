"""Builds a training step from a model, a loss and an optimiser. Nothing here holds state."""
