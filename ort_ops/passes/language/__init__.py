"""Restates a language model that was exported to generate as one that reads whole texts."""
