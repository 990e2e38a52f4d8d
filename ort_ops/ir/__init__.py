"""The graph that every pass works on: values and nodes, their shapes, the operator table and the pattern driver."""
