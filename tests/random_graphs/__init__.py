"""Seeded random models, whose training steps are compared with PyTorch in float64. See docs/testing.md."""
