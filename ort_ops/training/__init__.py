"""Losses, optimisers, the training step, and the Trainer that runs it."""
