"""What our rules handle of ONNX Runtime's own operators. These grow without a new version, so all else is refused."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from ort_ops.errors import GradientError
from ort_ops.graph import contents, dims, dtypes, idioms, schemas
from ort_ops.graph.registry import Expansion, Key, expansion
from ort_ops.graph.value import Node, Value

DOMAIN = "com.microsoft"


@dataclass(frozen=True)
class Handled:
    """What a rule is right for, named as in the schema. Inputs and outputs are in order, with "-" for a gap."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Sequence[str]
    only_at: Mapping[str, Any]  # attributes that are handled at their default alone, with that default


HANDLED: dict[Key, Handled] = {}


def declare(op_type: str, domain: str, inputs: str, outputs: str, attributes: str = "", **only_at: Any) -> None:
    """Say what an operator's rule handles, in names separated by spaces."""
    HANDLED[domain, op_type] = Handled(inputs.split(), outputs.split(), attributes.split(), only_at)


def contrib_expansion(
    op_type: str, inputs: str, outputs: str, attributes: str = "", **only_at: Any
) -> Callable[[Expansion], Expansion]:
    """Register an expansion in com.microsoft, with the declaration that the engine holds its nodes to."""

    def decorate(function: Expansion) -> Expansion:
        declare(op_type, DOMAIN, inputs, outputs, attributes, **only_at)

        @expansion(op_type, DOMAIN)
        def expand(node: Node) -> Sequence[Value | None]:
            # Of other nodes the builder still asks the shapes, and a shared buffer changes all but the first.
            return function(node)[: 1 if any(unhandled(node)) else None]

        return function

    return decorate


@cache
def runtime_schema(domain: str, op_type: str) -> Any:
    """The installed ONNX Runtime's schema, or None."""
    every = runtime.get_all_operator_schema()
    return next((each for each in every if (each.domain, each.name) == (domain, op_type)), None)


def runtime_default(domain: str, op_type: str, name: str) -> Any:
    """The default that the installed ONNX Runtime states for an attribute, or None."""
    schema = runtime_schema(domain, op_type)
    if schema is None or name not in schema.attributes:
        return None
    stated = onnx.AttributeProto.FromString(schema.attributes[name]._default_value)
    value = onnx.helper.get_attribute_value(stated) if stated.type else None
    return value.decode() if isinstance(value, bytes) else value


def _port(node: Node, kind: str, index: int) -> str:
    formals = getattr(runtime_schema(node.domain, node.op_type), f"{kind}s", ())
    return f"its {kind} `{formals[index].name}`" if index < len(formals) else f"its {kind} {index}"


def unhandled(node: Node) -> Iterator[str]:
    """Whatever the node has beyond its operator's declaration, if there is one."""
    if (handled := HANDLED.get((node.domain, node.op_type))) is None:
        return
    for name in node.attributes:
        if name not in handled.attributes:
            default = handled.only_at.get(name, runtime_default(node.domain, node.op_type, name))
            if node.attribute(name) != default:
                yield f"its attribute `{name}` = {node.attribute(name)!r}"
    given = [index for index, value in enumerate(node.inputs) if value is not None]
    made = [index for index in range(len(node.outputs)) if index not in node.blank]
    for kind, used, names in (("input", given, handled.inputs), ("output", made, handled.outputs)):
        yield from (_port(node, kind, index) for index in used if index >= len(names) or names[index] == "-")


def refusal(what: str) -> GradientError:
    return GradientError(f"no gradient rule for {what}; export the model without it, or in standard operators")


def refuse_unhandled(node: Node) -> None:
    if found := list(unhandled(node)):
        raise refusal(" and ".join(found))


def refused_where(node: Node, wrong: Value, x: Value, fault: str) -> Value:
    """`x`, unless the sizes are `wrong`. That is an error now if they are known, and else when the gradient runs."""
    if (known := contents.integers(wrong)) == [True]:
        raise GradientError(fault)
    if known == [False]:
        return x
    # Unlike the Gather of `idioms.require`, a Reshape fails on CUDA too, where `wrong` may have been computed.
    g = x.builder
    zero = g.op("Reshape", np.zeros(1, np.float32), g.vector(idioms.count(wrong) + 1), name=f"{node}: {fault}")
    checked = g.Reshape(x, idioms.shape_of(x) + zero.astype(dtypes.INT64), allowzero=1)
    checked.shape = x.shape
    return checked


def probe(node: Node, first: np.ndarray, *others: np.ndarray, **attributes: Any) -> Value:
    """The first entry that the node's own kernel gives for these float32 operands. It tells differing kernels apart."""
    g = node.builder
    # Reading the node's output keeps this from being folded into a constant, which the CPU's kernel would do.
    zero = (node.output.reshape(-1)[:1].astype(dtypes.FLOAT) > np.inf).astype(dtypes.FLOAT).sum()
    # The builder would infer this node's shape by expanding it, and so probe again.
    converted = {name: schemas.attribute(name, value, None) for name, value in attributes.items()}
    twin = Node(g, node.op_type, node.domain, [zero + first, *map(g.constant, others)], converted)
    twin.outputs = [Value(g, dtypes.FLOAT, dims.unknown(first.ndim))]
    twin.output.producer = twin
    g.nodes.append(twin)
    return twin.output.reshape(-1)[0]
