"""Runs ONNX's own node tests through the finite-difference check.

`python -m tests.rules.node_tests` writes docs/coverage.md.
"""

import os
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from zlib import crc32

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case.node import collect_testcases
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import ort_ops
from ort_ops.ir.table import EXPANSIONS, RULES
from ort_ops.testing.oracle import flat, has_floats, shaped
from tests.autodiff.differences import ENTRIES, RUNTIME_ERRORS, check, plain_session
from tests.support import ROTATION, THOROUGH, open_session

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"
SEVERAL = "several nodes"
ONE_EXPANDED_IN = 1 if THOROUGH else 10  # for the test run; the coverage page is made from all
NOT_DIFFERENTIABLE = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
# ONNX Runtime has a kernel for each of these, and yet fails on it; on the last two, only with its optimiser.
NOT_RUN = {
    "test_attention_4d_diff_heads_mask4d_padded_kv",
    "test_gru_batchwise",
    "test_lstm_batchwise",
    "test_maxunpool_export_4d",
    "test_simple_rnn_batchwise",
    "test_groupedmatmul_transB_empty_2_0_expanded",
    "test_groupedmatmul_zero_selections_expanded",
}


@dataclass
class NodeTest:
    name: str
    operator: str  # or SEVERAL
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
        except runtime.Fail as error:
            if "opset" not in str(error).lower():
                raise
        else:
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


def _as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _prepare(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    if {entry.domain for entry in model.opset_import} != {""} or case.name in NOT_RUN:
        return None
    given, expected = (list(map(_as_array, values)) for values in case.data_sets[0])
    feeds = {formal.name: value for formal, value in zip(model.graph.input, given, strict=True)}
    wrt = _differentiable_inputs(model, feeds)
    # A session neither takes nor returns the types that NumPy lacks, such as bfloat16.
    if not wrt or any(isinstance(each, np.ndarray) and each.dtype.isbuiltin == 2 for each in (*given, *expected)):
        return None
    # A test written for a newer opset than the runtime's often runs just the same at the runtime's.
    was_newer = model.opset_import[0].version > newest_opset()
    model.opset_import[0].version = min(model.opset_import[0].version, newest_opset())
    try:
        plain = plain_session(model)
    except RUNTIME_ERRORS as error:
        is_unknown = was_newer and isinstance(error, runtime.InvalidGraph | runtime.Fail)
        if is_unknown or isinstance(error, runtime.NotImplemented):
            return None
        raise
    plain.run(None, feeds)
    results = open_session(model).run(None, feeds)  # with ONNX Runtime's optimiser
    if not any(map(has_floats, results)) or (was_newer and not all(map(_agree, results, expected))):
        return None
    random = np.random.default_rng(0)
    feeds.update({name: _off_the_kinks(feeds[name], random, outwards="acosh" in case.name) for name in wrt})
    operator = model.graph.node[0].op_type if len(model.graph.node) == 1 else SEVERAL
    return NodeTest(case.name, operator, model, feeds, wrt)


@cache
def node_tests(one_expanded_in=1):
    """Those of the default domain that ONNX Runtime runs, with a differentiable input and a float output.

    An "expanded" test repeats another with the operator's function body in its place, and takes far longer.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [
            case
            for case in collect_testcases()
            if "_expanded" not in case.name or (crc32(case.name.encode()) + ROTATION) % one_expanded_in == 0
        ]
        return [test for case in cases if (test := _prepare(case)) is not None]


def outcome(test):
    """One of "passed", "refused" (an error that says so), "undecided" and "wrong", and the message."""
    try:
        check(test.model, test.feeds, test.wrt)
    except UserWarning as warning:
        return "undecided", str(warning).partition(" Try")[0]
    except Exception as error:
        if isinstance(error, ort_ops.Error) and not isinstance(error, AssertionError):
            return "refused", str(error)
        return "wrong", f"{type(error).__name__}: {error}"
    return "passed", ""


def _source_of_gradient(domain, op_type):
    if (domain, op_type) in RULES:
        return "rule"
    if (domain, op_type) in EXPANSIONS:
        return "expansion"
    schema = None if domain else onnx.defs.get_schema(op_type)
    return "function body" if schema and (schema.has_function or schema.has_context_dependent_function) else None


def _takes_and_gives_floats(schema):
    def floats(formals):
        return [f for f in formals if "tensor(float)" in f.types and f.differentiation_category != NOT_DIFFERENTIABLE]

    return bool(floats(schema.inputs) and floats(schema.outputs))


def page(outcomes):
    """The text of the coverage page, from each test's outcome."""
    tally = defaultdict(Counter)
    for test in node_tests():
        tally[test.operator][outcomes[test.name][0]] += 1
    total = sum(tally.values(), Counter())
    schemas = [each for each in onnx.defs.get_all_schemas() if not each.domain and not each.deprecated]
    standard = sorted({each.name for each in schemas if _takes_and_gives_floats(each) or ("", each.name) in RULES})
    fused = sorted(op_type for domain, op_type in {*RULES, *EXPANSIONS} if domain == "com.microsoft")

    def row(name):
        passed = f"{tally[name]['passed']} of {tally[name].total()}" if tally[name] else ""
        return f"| {name} | {_source_of_gradient('', name) or '**none**'} | {passed} |"

    def reason(message):
        return message.splitlines()[1 if "\n" in message else 0].strip()

    return "\n".join([
        "# Gradient coverage",
        "",
        f"Generated by `python -m tests.rules.node_tests`, with ONNX {onnx.__version__} and ONNX Runtime {ort.__version__}.",
        "",
        f"Of ONNX's own node tests, ONNX Runtime's CPU provider runs {total.total()} that have a differentiable input.",
        f"**{total['passed']} ({total['passed'] / total.total():.1%}) pass** a check against finite differences of ONNX Runtime's own results,",
        f"{total['refused']} are refused with an error, {total['undecided']} are too small for differences to decide, and {total['wrong']} are wrong.",
        f"The check is [`check_gradients`](testing.md) with {ENTRIES} probes, after moving the inputs off ties and kinks.",
        f"A test written for an opset after {newest_opset()} counts if it gives its expected result at {newest_opset()}.",
        "",
        "## Tests that do not pass",
        "",
        "| test | message |",
        "|---|---|",
        *(f"| `{name}` | {reason(message)} |" for name, (result, message) in outcomes.items() if result != "passed"),
        "",
        "## Default domain",
        "",
        "A *rule* is written for the operator. An *expansion* (ours) or a *function body* (ONNX's) spells it out in",
        "operators that have rules. Where the last column is empty, ONNX has no test that ONNX Runtime runs.",
        "",
        "| operator | gradient from | node tests passed |",
        "|---|---|---|",
        *map(row, standard),
        f"| tests of several nodes | | {tally[SEVERAL]['passed']} of {tally[SEVERAL].total()} |",
        "",
        "## com.microsoft",
        "",
        ", ".join(fused) + ", and SimplifiedLayerNormalization in the default domain.",
        "",
    ])  # fmt: skip


if __name__ == "__main__":
    PAGE.write_text(page({test.name: outcome(test) for test in node_tests()}))
