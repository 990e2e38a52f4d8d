"""The checks that every operator of ours passes, on every back end, driven by tests/ops/cases."""

import itertools
import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_ops
from ort_ops.ir import dtypes
from ort_ops.ir.table import OPERATORS
from tests.ops.cases import Case, all_cases
from tests.support import FLOAT_TYPES, TOLERANCE, assert_close, finite_differences, is_float, open_session, run

SPECS = {operator.name: operator for operator in OPERATORS.values() if operator.has_kernels}
CASES = all_cases()
GOOD = [case for case in CASES if case.error is None]
SMOOTH = [case for case in GOOD if case.smooth]
BAD = [case for case in CASES if case.error is not None]
PADDLE = Path(os.environ.get("ORT_OPS_PADDLE_CASES", Path(__file__).parents[3] / "shared/cases/paddle.json"))


def type_of(port, float_type):
    return port.allowed(dtypes.parse(float_type))[0] or dtypes.parse(float_type)


def feeds_of(case, dtype="float64"):
    def typed(port, array):
        wanted = type_of(port, dtype)
        return array.astype(wanted.numpy() if wanted.is_floating_point() else dtype) if is_float(array) else array

    ports = zip(SPECS[case.op].inputs, case.inputs, strict=False)
    return {port.name: typed(port, array) for port, array in ports if array is not None}


def hand_written(case, feeds, outputs, shapes="dynamic"):
    """The case as a user would write it with onnx.helper: one node, no function and no value_info."""
    spec, helper = SPECS[case.op], onnx.helper
    declare = {"static": lambda a: a.shape, "dynamic": lambda a: [None] * a.ndim, "unknown": lambda a: None}[shapes]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), declare(array))
        for name, array in feeds.items()
    ]
    input_names = [port.name if port.name in feeds else "" for port in spec.inputs[: len(case.inputs)]]
    output_names = [port.name if port.name in outputs else "" for port in spec.outputs]
    node = helper.make_node(case.op, input_names, output_names, "n", domain=spec.domain, **case.attributes)
    types = {port.name: type_of(port, inputs[0].type.tensor_type.elem_type) for port in spec.outputs}
    results = [helper.make_tensor_value_info(name, types[name], None) for name in outputs]
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid(spec.domain, 1)]
    return helper.make_model(helper.make_graph([node], "g", inputs, results), opset_imports=opsets, ir_version=8)


def reference(case, feeds):
    spec = SPECS[case.op]
    inputs = [feeds.get(port.name) for port in spec.inputs]
    attributes = {
        **spec.attributes,
        **{k: float(np.float32(v)) if isinstance(v, float) else v for k, v in case.attributes.items()},
    }
    with np.errstate(all="ignore"):
        results = spec.reference(*(a.astype(np.float64) if is_float(a) else a for a in inputs), **attributes)
    return {port.name: np.asarray(result) for port, result in zip(spec.outputs, results, strict=True)}


def subsets(items):
    return [chosen for size in range(1, len(items) + 1) for chosen in itertools.combinations(items, size)]


def output_subsets(case):
    spec = SPECS[case.op]
    required = {port.name for port in spec.outputs if not port.optional}
    found = [chosen for chosen in subsets([port.name for port in spec.outputs]) if required <= set(chosen)]
    return found[:-1][:1] + found[-1:] if case.costly else found


def test_every_operator_has_cases():
    assert {case.op for case in SMOOTH} == set(SPECS)


@pytest.mark.parametrize("case", [case for case in GOOD if case.expected is not None], ids=str)
def test_reference_gives_the_values_worked_out_by_hand(case):
    for actual, expected in zip(reference(case, feeds_of(case)).values(), case.expected, strict=False):
        np.testing.assert_array_equal(actual.astype(np.float64), np.array(expected, np.float64), strict=True)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("case", GOOD, ids=str)
def test_every_subset_of_outputs_matches_the_reference(case, dtype, backend):
    feeds = feeds_of(case, dtype)
    expected, types = reference(case, feeds), {port.name: type_of(port, dtype) for port in SPECS[case.op].outputs}
    for outputs in output_subsets(case):
        for name, actual in run(hand_written(case, feeds, outputs), feeds, backend).items():
            assert actual.dtype == types[name].numpy()
            assert_close(actual, expected[name], TOLERANCE[dtype], name)


@pytest.mark.parametrize("shapes", ["static", "unknown"])
@pytest.mark.parametrize("case", GOOD, ids=str)
def test_declared_shapes_make_no_difference(case, shapes, backend):
    feeds = feeds_of(case, "float32")
    expected = reference(case, feeds)
    for name, actual in run(hand_written(case, feeds, list(expected), shapes), feeds, backend).items():
        assert_close(actual, expected[name], TOLERANCE["float32"], name)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("case", GOOD, ids=str)
def test_written_model_is_valid_and_runs_without_the_plugin(case, dtype):
    spec, feeds, g = SPECS[case.op], feeds_of(case, dtype), ort_ops.Builder()
    values = {name: g.input(name, array.dtype, array.shape) for name, array in feeds.items()}
    results = spec(*(values.get(port.name) for port in spec.inputs), **case.attributes)
    expected = reference(case, feeds)
    for outputs in output_subsets(case):
        model = g.model(**{port.name: y for port, y in zip(spec.outputs, results, strict=True) if port.name in outputs})
        onnx.checker.check_model(model, full_check=True)
        plain = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        for name, actual in run(plain, feeds).items():
            assert_close(actual, expected[name], TOLERANCE[dtype], name)


@pytest.mark.filterwarnings("ignore:.*does not depend on")
@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_every_subset_of_gradients_matches_finite_differences(case, backend):
    """For the gradient operators among the cases, these are second derivatives."""
    feeds = feeds_of(case)
    outputs, random = reference(case, feeds), np.random.default_rng(0)
    model = hand_written(case, feeds, list(outputs))
    for of, value in [(name, value) for name, value in outputs.items() if is_float(value)]:
        seed = random.normal(size=value.shape)
        numeric = {
            name: finite_differences(lambda x: (reference(case, {**feeds, name: x})[of] * seed).sum(), array)  # noqa: B023
            for name, array in feeds.items()
            if is_float(array)
        }
        choices = subsets(list(numeric)) if len(numeric) <= 4 else [*zip(numeric), tuple(numeric)]
        # Second derivatives come from a decomposition, in which no kernel chooses what to compute.
        for wrt in choices[-1:] if case.costly or case.op.endswith(("Grad", "Update")) else choices:
            gradient = ort_ops.grad(model, of=of, wrt=wrt, output_grad=True)
            found = run(gradient, {**feeds, f"{of}_grad": seed}, backend)
            for name in wrt:
                np.testing.assert_allclose(found[f"{name}_grad"], numeric[name], atol=1e-7, strict=True, err_msg=name)


@pytest.mark.parametrize("case", BAD, ids=str)
def test_bad_input_is_named_or_gives_nan(case, backend):
    feeds = feeds_of(case, "float32")
    first = SPECS[case.op].outputs[0].name
    # Hiding the ranks leaves every check to the kernel. Standard operators have none to leave it to.
    model = hand_written(case, feeds, [first], "dynamic" if backend == "standard" else "unknown")
    if backend == "standard" and not (case.bad_values and not case.error.startswith("Indices[")):
        with pytest.raises(Exception, match=r"ONNXRuntimeError|'n'"):
            run(model, feeds, backend)
    elif case.bad_values and backend in ("cuda", "standard"):
        assert np.isnan(run(model, feeds, backend)[first]).any()
    else:
        with pytest.raises(ort_ops.Error, match=re.escape(f"{case.op} 'n': {case.error}") + "$"):
            run(model, feeds, backend)


@pytest.mark.parametrize("case", [case for case in BAD if not case.bad_values and case.op != "SumToShape"], ids=str)
def test_bad_shapes_are_caught_while_the_graph_is_built(case):
    spec, g = SPECS[case.op], ort_ops.Builder()
    values = {name: g.input(name, array.dtype, array.shape) for name, array in feeds_of(case).items()}
    with pytest.raises(ort_ops.Error, match=re.escape(f"{case.op} 'n': {case.error}")):
        spec(*(values.get(port.name) for port in spec.inputs), name="n", **case.attributes)


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        ("SmoothL1Loss", [[[1.0]], [[1]]], "Y has type int64, but needs X's type, float32. Cast it."),
        ("ElementwiseMul", [[1], [1]], "X has type int64, but needs float32, float64, float16 or bfloat16. Cast it."),
        ("SequenceExpand", [[1.0], [0.0, 1.0]], "Offsets has type float32, but needs int64. Cast it."),
        ("ModifiedHuberLoss", [[1.0], [True]], "Y has type bool, but needs X's type, float32, or int64. Cast it."),
        ("ElementwiseMul", [[1.0]], "Y is required, but missing."),
    ],
)
def test_wrong_types_are_named(op, inputs, message, backend):
    case = Case(op, "", list(map(np.array, inputs)))
    with pytest.raises(ort_ops.Error, match=re.escape(f"{op} 'n': {message}")):
        open_session(hand_written(case, feeds_of(case, "float32"), ["Out"]), backend)


@pytest.mark.parametrize(
    ("op", "shapes", "more"),
    [
        ("SmoothL1Loss", [(1, 10**6)] * 2, []),
        ("ElementwiseMulGrad", [(10**6, 1), (10**6, 1), (1,)], []),
        ("SequenceExpandGrad", [(10**6, 1)], [[0, 10**6]]),
        ("SumToShape", [(10**6, 2)], [[2]]),
        ("IndexAdd", [(10**6,)], [np.zeros(10**6, np.int64), 1]),
        ("GatherSum", [(1,)], [np.zeros(10**6, np.int64), [0, 10**6]]),
    ],
)
def test_a_million_terms_sum_accurately(op, shapes, more, backend):
    arrays = [np.full(shape, 0.1 + 0.3 * index) for index, shape in enumerate(shapes)]
    case = Case(op, "", [*arrays, *map(np.array, more)])
    feeds = feeds_of(case, "float32")
    name, expected = min(reference(case, feeds).items(), key=lambda item: item[1].size)
    assert_close(run(hand_written(case, feeds, [name]), feeds, backend)[name], expected, 1e-5)


def paddle_cases():
    if not PADDLE.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"Paddle's recorded results are not at {PADDLE}"))]
    return [pytest.param(entry, id=entry["name"]) for entry in json.loads(PADDLE.read_text()) if entry["op"] in SPECS]


@pytest.mark.parametrize("recorded", paddle_cases())
def test_paddle_recorded_results(recorded, backend):
    def array(entry):
        return np.array(entry["data"], entry["dtype"]).reshape(entry["shape"])

    feeds = {name: array(entry) for name, entry in recorded["inputs"].items()}
    ports = SPECS[recorded["op"]].inputs
    case = Case(recorded["op"], "", [feeds.get(port.name) for port in ports], recorded["attributes"])
    model = hand_written(case, feeds, list(recorded["outputs"]))
    gradient = ort_ops.grad(model, of="Out", wrt=list(recorded["input_grads"]), output_grad=True)
    found = run(gradient, {**feeds, "Out_grad": array(recorded["out_grad"])}, backend)
    expected = {**recorded["outputs"], **{f"{name}_grad": entry for name, entry in recorded["input_grads"].items()}}
    for name, entry in expected.items():
        assert_close(found[name], array(entry), 1e-6, name)
