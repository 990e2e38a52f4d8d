"""Turns arrays, files and iterables into batches."""
