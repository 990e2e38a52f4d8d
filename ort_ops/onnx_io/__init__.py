"""Reads ONNX files into a graph, and writes graphs as ONNX files."""
