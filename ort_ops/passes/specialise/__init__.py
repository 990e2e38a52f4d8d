"""Fits a step to the batches that it meets: every size becomes a formula in theirs, and shape arithmetic goes."""
