"""Models that train on real data: examples and convergence tests at once. Run one with `python -m models NAME`."""
