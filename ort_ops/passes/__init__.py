"""Functions that change a graph, or the user's model before it becomes one."""
