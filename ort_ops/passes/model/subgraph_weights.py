"""Moves the initializers of subgraphs to the main graph, where training finds each by its name."""

from itertools import count

import onnx_ir


def are_in_functions(model: onnx_ir.Model) -> bool:
    return any(graph.initializers for function in model.functions.values() for graph in function.subgraphs())


def lift(model: onnx_ir.Model) -> None:
    """onnx_ir's pass would take names that other subgraphs use, and leave behind what a subgraph returns."""
    subgraphs = list(model.graph.subgraphs())
    taken = set(model.graph.initializers)
    for graph in (model.graph, *subgraphs):
        taken.update(str(value.name) for value in (*graph.inputs, *(each for node in graph for each in node.outputs)))

    def claim(stem: str) -> str:
        candidates = (f"{stem}_{number}" if number else stem for number in count())
        taken.add(name := next(name for name in candidates if name not in taken))
        return name

    for graph in subgraphs:
        for name, value in list(graph.initializers.items()):
            if value.is_graph_input():
                continue
            for index in [index for index, output in enumerate(graph.outputs) if output is value]:
                result = onnx_ir.Value(name=claim(f"{name}_result"), type=value.type, shape=value.shape)
                graph.append(onnx_ir.Node("", "Identity", [value], outputs=[result]))
                graph.outputs[index] = result
            del graph.initializers[name]
            value.name = claim(name)
            model.graph.register_initializer(value)
