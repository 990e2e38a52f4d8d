"""Regions as CUDA source."""
