"""Teaches SmolLM2-135M-Instruct some facts, from the builder's float and 4-bit files, and asks onnxruntime-genai.

python -m models.language
"""
