"""Glob patterns over the several names that a weight or node goes by."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

import onnx_ir

from ort_ops.errors import ModelError, nearest

Patterns = str | Iterable[str]
_T = TypeVar("_T")
_SCOPES = "pkg.torch.onnx.name_scopes"
_QUOTED = re.compile(r"'([^']*)'")


def listed(patterns: Patterns | None, option: str) -> list[str]:
    found = [] if patterns is None else list(patterns) if isinstance(patterns, Iterable) else [patterns]
    if isinstance(patterns, str):
        return [patterns]
    if not all(isinstance(pattern, str) for pattern in found):
        raise ModelError(f"`{option}` is {patterns!r}, but must be a glob pattern or a list of them, such as 'head*'.")
    return found


def module_of(metadata: Mapping[str, str]) -> str:
    """The PyTorch module that a node came from, which the dynamo exporter notes beside a meaningless name."""
    scopes = _QUOTED.findall(metadata.get(_SCOPES, ""))
    return scopes[-2] if len(scopes) > 1 else ""


def node_names(name: str | None, op_type: str, metadata: Mapping[str, str]) -> list[str]:
    """The dotted spelling first, so that one pattern covers a layer's nodes and its named weights."""
    names = [name.strip("/").replace("/", "."), name] if name else []
    return [f"{module}.{op_type}", *names] if (module := module_of(metadata)) else names


def layer_of(name: str | None, op_type: str, metadata: Mapping[str, str]) -> str:
    """The module that a node came from, by its metadata or the path in its name; failing those, the node."""
    if _SCOPES in metadata:
        return module_of(metadata) or "(top level)"
    return (name or "").strip("/").rpartition("/")[0].replace("/", ".") or name or op_type


def origins(value: onnx_ir.Value) -> list[str]:
    """The names of what an optimiser folded into this initializer."""
    return _QUOTED.findall(value.metadata_props.get("pkg.onnxscript.optimizer.folded_from", ""))


def matches(pattern: str, names: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def select(patterns: Patterns | None, names: Mapping[_T, list[str]], option: str, kind: str) -> list[_T]:
    """The items that a pattern matches. A pattern that matches none is an error: it is most likely a typo."""
    chosen: set[_T] = set()
    for pattern in listed(patterns, option):
        found = [item for item, known in names.items() if matches(pattern, known)]
        if not found:
            everything = [name for known in names.values() for name in known]
            wider = f"*{pattern.strip('*')}*"
            hint = f"Did you mean {wider!r}?" if matches(wider, everything) else nearest(pattern, everything)
            raise ModelError(f"`{option}` has {pattern!r}, which matches no {kind}. {hint} See `ort-ops check MODEL`.")
        chosen.update(found)
    return [item for item in names if item in chosen]
