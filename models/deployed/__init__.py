"""Five jobs on pretrained vision and audio files. docs/deployed-models.md has their recipes and scores.

Each module has `write`, which makes the job's files in a folder; `train`, which makes tuned.onnx from them; and
`score`, which runs a model on the held-out data in plain ONNX Runtime.
"""
