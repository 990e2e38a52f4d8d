"""Runs ONNX's own node tests through the finite-difference check.

`python -m tests.autodiff.node_tests` writes docs/coverage.md.
"""

import os
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case.node import collect_testcases

import ort_ops
from ort_ops.autodiff.engine import find_rule
from ort_ops.graph.registry import EXPANSIONS, RULES
from ort_ops.graph.value import Node
from tests.autodiff.differences import check, flat, has_floats, plain_session, shaped
from tests.support import open_session

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"
NOT_DIFFERENTIABLE = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable


@dataclass
class NodeTest:
    name: str
    operator: str  # or "expanded", for a test of several nodes
    model: onnx.ModelProto
    feeds: dict
    wrt: list


@cache
def newest_opset():
    """The newest that this ONNX Runtime runs."""
    for version in range(onnx.defs.onnx_opset_version(), 17, -1):
        text = f'<ir_version: 10, opset_import: ["": {version}]> g(float x) => (float y) {{y = Relu(x)}}'
        try:
            plain_session(onnx.parser.parse_model(text))
        except Exception:
            continue
        return version


def _differentiable_inputs(model, feeds):
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    names = {name for name, value in feeds.items() if has_floats(value) and flat(value).size}
    if len(model.graph.node) == 1:
        node = model.graph.node[0]
        formal = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain).inputs
        names -= {
            n
            for n, f in zip(node.input, formal, strict=False)
            if f.differentiation_category == NOT_DIFFERENTIABLE or f.name == "scales"
        }
    return [name for name in feeds if name in names]


def _off_the_kinks(value, random, outwards):
    """The tests' round numbers sit on ties and kinks, where differences prove nothing."""
    start = flat(value)
    noise = random.uniform(0.01, 0.05, start.size)
    return shaped(np.where(start == 0, noise, start * (1 + noise if outwards else 1 - noise)), value)


def _agree(actual, expected):
    return not has_floats(actual) or np.allclose(flat(actual), flat(expected), 1e-2, 1e-3, equal_nan=True)


def _prepare(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    if {entry.domain for entry in model.opset_import} != {""}:
        return None
    # A test written for a newer opset than the runtime's often runs just the same at the runtime's.
    was_newer = model.opset_import[0].version > newest_opset()
    model.opset_import[0].version = min(model.opset_import[0].version, newest_opset())
    given = [np.asarray(value) if isinstance(value, np.generic) else value for value in case.data_sets[0][0]]
    feeds = {formal.name: value for formal, value in zip(model.graph.input, given, strict=True)}
    try:
        plain_session(model).run(None, feeds)
        results = open_session(model).run(None, feeds)  # with ONNX Runtime's optimiser, which breaks a few
    except Exception:
        return None
    wrt = _differentiable_inputs(model, feeds)
    if not wrt or not any(map(has_floats, results)):
        return None
    if was_newer and not all(map(_agree, results, case.data_sets[0][1])):
        return None
    random = np.random.default_rng(0)
    feeds.update({name: _off_the_kinks(feeds[name], random, outwards="acosh" in case.name) for name in wrt})
    operator = model.graph.node[0].op_type if len(model.graph.node) == 1 else "(several nodes)"
    return NodeTest(case.name, operator, model, feeds, wrt)


@cache
def node_tests():
    """Those of the default domain that ONNX Runtime runs, with a differentiable input and a float output."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [test for case in collect_testcases() if (test := _prepare(case)) is not None]


def outcome(test):
    """One of "passed", "refused" (an error that says so) and "wrong", and the message."""
    try:
        check(test.model, test.feeds, test.wrt)
    except ort_ops.Error as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    return "passed", ""
