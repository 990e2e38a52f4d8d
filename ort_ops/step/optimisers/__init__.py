"""Optimisers, as links of a chain that runs inside the graph."""
