"""Trains from a web step file as any binding would, with nothing but ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime as ort


def manifest_of(file):
    return json.loads(next(entry.value for entry in file.metadata_props if entry.key == "ort_ops.web"))


def first_state(file):
    graph = file.training_info[0].initialization
    model = onnx.helper.make_model(graph, ir_version=file.ir_version, opset_imports=file.opset_import)
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in graph.output), session.run(None, {}), strict=True))


class PlainLoop:
    def __init__(self, file, options=None):
        self.manifest, self.state = manifest_of(file), first_state(file)
        self.session = ort.InferenceSession(file.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def step(self, batch):
        feeds = {
            each["name"]: np.asarray(batch[each["name"]], each["type"]) for each in self.manifest["step"]["inputs"]
        }
        names = [output.name for output in self.session.get_outputs()]
        results = dict(zip(names, self.session.run(None, feeds | self.state), strict=True))
        self.status = results["status"]
        if not self.status.any():
            self.state = {name: results[f"next/{name}"] for name in self.state}
        return float(results["loss"])
