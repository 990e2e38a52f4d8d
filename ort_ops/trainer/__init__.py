"""The Trainer, its loop, and what it keeps: checkpoints, history and metrics."""
