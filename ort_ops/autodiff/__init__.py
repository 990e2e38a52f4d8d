"""Reverse-mode differentiation of a graph, by the rules in the operator table."""
