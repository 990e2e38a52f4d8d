"""What our rules handle of ONNX Runtime's own operators. These grow without a new version, so all else is refused."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from ort_ops.errors import GradientError
from ort_ops.ir.table import Key
from ort_ops.ir.value import Node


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
