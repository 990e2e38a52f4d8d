"""Packs the step, its first state, and the graphs that evaluate, predict and export into one ONNX file.

Each weight is stored once. The other graphs name the tensors that they lack, and a reader appends those.
"""

import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx
import onnx_ir
from onnx import helper, numpy_helper

from ort_ops.data import labels
from ort_ops.data.ports import ports_of
from ort_ops.errors import InputError, ModelError
from ort_ops.ir import ValueCheck, all_nodes, dtypes
from ort_ops.onnx_io import files, maps
from ort_ops.passes.program import through_graph
from ort_ops.passes.schedule.lower import uses_our_operators
from ort_ops.step import layout, update
from ort_ops.step.draft import Draft
from ort_ops.step.graph import StepGraph
from ort_ops.step.layout import MANIFEST_KEY
from ort_ops.step.options import Options
from ort_ops.step.pipeline import STEP_PASSES, Inference, build_step
from ort_ops.step.plan import Plan
from ort_ops.web.pipeline import portable

FORMAT_VERSION = 1


def _add_update(draft: Draft) -> None:
    """The update has no gate, so a batch without rows must give a bad status."""
    g, batch = draft.g, draft.settle_batch()[0]
    if rows := update.row_counts(g, batch):
        count = g.vector(*rows).sum(keepdims=True)
        draft.checks.append(ValueCheck("The batch has no rows.", count < 1, count))
    update.add_update(draft)


def _describe(step: StepGraph) -> dict[str, Any]:
    described = step.description
    ports = ports_of({name: step.builder.inputs[name] for name in described.batch}, described.targets)
    inputs = [
        {"name": name, "type": port.dtype.name, "shape": port.shape and [getattr(x, "name", x) for x in port.shape]}
        for name, port in ports.items()
    ]
    return {"inputs": inputs, "messages": described.messages}


def _first_state(state: Mapping[str, np.ndarray]) -> onnx.GraphProto:
    """A graph without inputs, whose outputs are the first values. Zeros take no room."""
    graph = onnx.GraphProto(name="first_state")
    for name, array in state.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.output.append(helper.make_tensor_value_info(name, kind, array.shape))
        if array.any():
            graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            shape, zero = f"shape/{name}", numpy_helper.from_array(np.zeros(1, array.dtype))
            sizes = numpy_helper.from_array(np.array(array.shape, np.int64))
            graph.node.append(helper.make_node("Constant", [], [shape], value=sizes))
            graph.node.append(helper.make_node("ConstantOfShape", [shape], [name], value=zero))
    return graph


def _export(model: onnx_ir.Model, state: Mapping[str, np.ndarray]) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The model without the weights that change, and the name under which it takes each from the state."""
    proto = files.to_proto(through_graph(model) if uses_our_operators(model) else model.clone())
    graph, names = proto.graph, {}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if (held := layout.WEIGHT + tensor.name) not in state:
            continue
        is_float32 = tensor.data_type == onnx.TensorProto.FLOAT
        names[held] = tensor.name if is_float32 else held
        if not is_float32:
            graph.node.insert(0, helper.make_node("Cast", [held], [tensor.name], to=tensor.data_type))
            proto.ir_version = max(proto.ir_version, 4)  # from which an initializer need not be an input
            for value in [value for value in graph.input if value.name == tensor.name]:
                graph.input.remove(value)
        del graph.initializer[index]
    for entry in [entry for entry in proto.metadata_props if entry.key == labels.METADATA_KEY]:
        proto.metadata_props.remove(entry)
    return proto, names


def _attach(file: onnx.ModelProto, name: str, model: onnx.ModelProto) -> list[str]:
    """Returns the names of the model's initializers that are now the file's."""
    attached, shared = file.training_info[0].algorithm.initializer, []
    held = {tensor.name: tensor for tensor in (*file.graph.initializer, *attached)}
    for index, tensor in reversed(list(enumerate(model.graph.initializer))):
        if tensor.name not in held:
            attached.append(tensor)
        elif tensor != held[tensor.name]:
            continue
        shared.append(tensor.name)
        del model.graph.initializer[index]
    attached.append(
        numpy_helper.from_array(np.frombuffer(model.SerializeToString(), np.uint8), f"{MANIFEST_KEY}/{name}")
    )
    return shared[::-1]


def _warn_of_loops(step: StepGraph) -> None:
    if loops := [node for node in all_nodes(step.builder.nodes) if node.is_a("Loop", "Scan", "SequenceMap")]:
        warnings.warn(
            f"The step has {len(loops)} loops, from the model's own or from its recurrent layers. WebGPU has none, so "
            "ONNX Runtime drives them from the CPU, and copies what they read. WebAssembly may be faster.",
            stacklevel=4,
        )


def web_step(plan: Plan, options: Options) -> onnx.ModelProto:
    if options.precision != "float32":
        raise InputError(f"precision is {options.precision!r}, but runtime='web' has only 'float32'. Leave it out.")
    if options.qat or options.carry or maps.are_in(plan.model):
        raise InputError("runtime='web' takes neither `qat`, `carry` nor a model with ZipMap. Train it with a Trainer.")
    model = plan.model
    plan.trained = [entry for entry in plan.trained if entry.name in model.graph.initializers]  # which it can export
    if (size := files.weight_bytes(model)) > files.LARGEST_PROTO:
        raise ModelError(f"The weights take {size / 1e9:.1f} GB, but runtime='web' holds 2 GB. Use a smaller model.")
    step, state = build_step(plan, options, {**STEP_PASSES, "update": _add_update})
    if any(name.startswith(layout.AVERAGE) for name in state):
        raise InputError("runtime='web' exports the weights as they are, so it takes no MovingAverage. Leave that out.")
    inference = Inference(model, plan.adaptation, state)
    built = {"step": step, "evaluation": inference.evaluation(options), "prediction": inference.prediction()}
    graphs = {name: portable(graph.linked(model)) for name, graph in built.items()}
    step, described = graphs["step"], step.description
    _warn_of_loops(step)
    state = {name: array.astype(dtypes.show(step.builder.inputs[name].dtype)) for name, array in state.items()}

    step.builder.metadata.clear()
    file = files.to_proto(step.to_model())
    file.training_info.add(initialization=_first_state(state)).algorithm.name = "attachments"
    entries = {name: _describe(graph) for name, graph in graphs.items()}
    for name in ("evaluation", "prediction"):
        entries[name]["initializers"] = _attach(file, name, files.to_proto(graphs[name].to_model()))
    exported, weights = _export(model, state)
    labelled = next((target for target in described.targets if target.has_labels), None)
    manifest = {
        "format_version": FORMAT_VERSION,
        **entries,
        "export": {"initializers": _attach(file, "export", exported), "weights": weights},
        "state": [{"name": name, "type": array.dtype.name, "shape": array.shape} for name, array in state.items()],
        "targets": [asdict(target) | ({} if target.has_labels else {"kind": "values"}) for target in described.targets],
        "trained": described.trained,
        "unused": described.unused,
        "batches_per_update": described.batches_per_update,
        "seed": options.seed % 2**32,
        "labels": labelled and labels.stored(model.metadata_props, labelled),
    }
    file.metadata_props.add(key=MANIFEST_KEY, value=json.dumps(manifest, default=int))
    return file
