"""Takes shape arithmetic out of the graph. Its results become inputs, which the host works out for each batch."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np

from ort_ops.ir import Graph, Node, Results, Value, contents, dtypes, eliminate_dead_code, rewrite
from ort_ops.ir.sizes import Exact
from ort_ops.passes.specialise import host_values
from ort_ops.passes.specialise.host_values import Recipe

PREFIX = "ort_ops.sizes/"


def size_input(g: Graph, entries: Sequence[Exact] | np.ndarray, dtype: dtypes.DataType = dtypes.INT64) -> Value:
    known = np.array(entries, object)
    name = PREFIX + sha256(repr((dtype, known.tolist())).encode()).hexdigest()[:16]
    if name not in g.inputs:
        g.add_input(name, Value(g, dtype, known.shape)).known = known
    return g.inputs[name]


def detach_shape_arithmetic(g: Graph) -> None:
    def detached(node: Node) -> Results:
        output = node.output
        if len(node.outputs) > 1 or node.is_a("Constant") or output.known is None or contents.exact(output) is None:
            return None
        assert output.dtype is not None
        is_constant = contents.integers(output) is not None
        return g.constant(output.known, output.dtype) if is_constant else size_input(g, output.known, output.dtype)

    rewrite(g, detached)


def feed_sizes(g: Graph) -> dict[str, Recipe]:
    """How to fill each such input. A value gets one for each kind of reader, since some want it on the host."""
    recipes, names = {}, dict[Value, str]()
    for node in list(g.nodes):
        for index, value in enumerate(node.inputs):
            if value is None or (value.producer is not None and value.producer.is_a("Constant")):
                continue
            is_setting = index in node.traits.sizing and value.producer is not None
            if (is_setting or str(value.name).startswith(PREFIX)) and (recipe := host_values.recipe(value)):
                name = f"{names.setdefault(value, f'{PREFIX}{len(names)}')}/{node.op_type}/{min(index, 9)}"
                if name not in recipes:
                    recipes[name] = recipe
                    g.add_input(name, value.like())
                with node.relinked():
                    node.inputs[index] = g.inputs[name]
    for name, value in list(g.inputs.items()):
        if name.startswith(PREFIX) and name not in recipes:
            if (value.uses or value in g.roots) and (recipe := host_values.recipe(value)):
                recipes[name] = recipe  # for the body of a loop
            else:
                del g.inputs[name]
    eliminate_dead_code(g)
    return recipes
