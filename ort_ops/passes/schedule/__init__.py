"""Fits a graph to the machine: types, the order of nodes, memory, and the operators that a back end has."""
