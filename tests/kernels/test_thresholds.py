"""Every kernel against float64 on both sides of each of its block sizes and switches, and on degenerate shapes.

tests/kernels/thresholds has the tables. The CPU must also give the same bits with any threads and instruction set.
"""

import ctypes
import functools
import itertools
import shutil

import ml_dtypes
import numpy as np
import pytest

import ort_ops
from tests.kernels.harness import FLOATS, SPECS, reference, run, typed, wide
from tests.kernels.thresholds import cpu, cuda, families, sources
from tests.kernels.thresholds.families import FAMILIES
from tests.kernels.thresholds.shapes import degenerate_shapes, shapes_of, usual_sizes
from tests.kernels.thresholds.untabled import NO_THRESHOLDS, OUT_OF_REACH
from tests.support import TOLERANCE, is_float

TABLES = {"cpu": cpu.TABLES, "cuda": cuda.TABLES}
# What rounding in the type that a kernel computes in may add, relative to the terms. A misplaced block is far beyond it.
NOISE = {4: 3e-5, 8: 1e-10}
TF32_NOISE = 4e-3
PRODUCTS = (
    "Linear",
    "Conv2d",
    "FusedAttention",
    "BiasedAttention",
    "BatchProduct",
    "Recurrence",
)  # their last bits depend on whether the processor has FMA


@pytest.fixture
def device(device_backend):
    return device_backend


@pytest.fixture(scope="session")
def library_for(tmp_path_factory):
    """The CPU's library, held to an instruction set. It chooses when it is loaded, so each set needs its own copy."""

    @functools.cache
    def load(instructions):
        path = shutil.copy(ort_ops.library_path("cpu"), tmp_path_factory.mktemp(instructions))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ORT_OPS_CPU_ISA", instructions)
            ctypes.CDLL(path)
        return path

    return load


def rows_of(table, dtype):
    return list(table(functools.partial(sources.Source, element_bytes=dtype.itemsize), dtype.itemsize))


def assert_right(call, dtype, found, expected, label):
    for index, (result, value) in enumerate(zip(found, expected, strict=True)):
        if result is None:
            continue
        with np.errstate(all="ignore"):
            right = result == value.astype(result.dtype)
            if not right.all() and is_float(result):
                right |= abs(wide(result) - value) <= allowed_error(call, dtype, result.dtype, value)
        place = tuple(np.argwhere(~right)[0].tolist()) if not right.all() else None
        assert place is None, f"Output {index} of {label} is {result[place]} at {place}, and not {value[place]}."


def allowed_error(call, dtype, result_type, value):
    """Two roundings to the result's type, a quick division in the wide one, and the noise of any inexact terms."""
    limits, wide_size = ml_dtypes.finfo(result_type), max(dtype.itemsize, 4)
    allowed = (float(limits.eps) + 3 * np.finfo(f"f{wide_size}").eps) * abs(value) + float(limits.smallest_subnormal)
    if call.coarse:
        noise = max(NOISE[wide_size], TOLERANCE[dtype.name], TF32_NOISE * call.attributes.get("tf32", 0))
        return allowed + noise * abs(value).max(initial=call.terms)
    return allowed if call.terms is None else allowed + NOISE[wide_size] * (abs(value) + call.terms)


def check_call(device, dtype, call, shape, library_for):
    inputs = typed(call.op, dtype, call.inputs)
    expected, label = reference(call.op, inputs, **call.attributes), f"{call.op} {call.attributes} on {shape}"
    outputs = functools.partial(run, device, call.op, inputs, [value.shape for value in expected], **call.attributes)
    first = outputs(threads=1)
    assert_right(call, dtype, first, expected, label)
    if device == "cuda":
        assert_right(call, dtype, outputs(threads=1, shift=1), expected, f"misaligned {label}")
        return
    # Most shapes have fewer than 9 units of work.
    for threads, instructions, shift in [(2, "baseline", 0), (3, "avx2", 0), (9, "best", 1)]:
        found = outputs(threads=threads, library=library_for(instructions), shift=shift)
        if instructions == "baseline" and call.op.startswith(PRODUCTS):
            assert_right(call, dtype, found, expected, f"baseline {label}")
        else:
            is_same = all(a.tobytes() == b.tobytes() for a, b in zip(first, found, strict=True))
            assert is_same, f"The bits of {label} change with {threads} threads and the {instructions} instructions."


def check_shapes(device, dtype, cases, library_for):
    calls = 0
    for family, only, shape in cases:
        for call in family(**shape):
            if only in (None, call.op):
                check_call(device, dtype, call, shape, library_for)
                calls += 1
    assert calls


@pytest.mark.parametrize(
    ("device_backend", "table", "dtype"),
    [
        pytest.param(device, table, dtype, id=f"{device}-{table.__name__}-{dtype}")
        for device, tables in TABLES.items()
        for table in tables
        for dtype in FLOATS
        if rows_of(table, dtype)
    ],
    indirect=["device_backend"],
)
def test_both_sides_of_each_threshold(device, table, dtype, library_for):
    cases = [(row.family, row.only, shape) for row in rows_of(table, dtype) for shape in shapes_of(row)]
    if dtype.itemsize == 2:  # the half types share their thresholds, and take turns
        cases = cases[FLOATS.index(dtype) % 2 :: 2]
    check_shapes(device, dtype, cases, library_for)


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_degenerate_shapes(device, family, dtype, library_for):
    cases = [(family, None, shape) for shape in degenerate_shapes(family)]
    if dtype != np.float32:  # the other types take turns
        cases = cases[FLOATS.index(dtype) % 3 :: 3]
    check_shapes(device, dtype, cases, library_for)


def with_fewer_outputs(spec, shapes):
    if spec.repeats:
        return [[*shapes[:-1], None]]
    choices = ([shape, None] if port.optional else [shape] for shape, port in zip(shapes, spec.outputs, strict=True))
    return [some for some in itertools.product(*choices) if 0 < some.count(None) < len(some)]


OTHER_PATHS = [
    (families.attention, {"size": 5}),
    (families.convolution, {"channels": 3, "tf32": 1}),
    (families.convolution, {"images": 0}),
    (families.row_norm, {"width": 5}),
]


@pytest.mark.parametrize("dtype", FLOATS[::2], ids=str)
@pytest.mark.parametrize(("family", "axes"), [*((family, {}) for family in FAMILIES), *OTHER_PATHS])
def test_one_tensor_that_is_misaligned_or_unwanted(device, family, axes, dtype):
    """The sizes are whole packs, so that the odd tensor alone decides which kernel runs."""
    for call in family(**{**dict.fromkeys(usual_sizes(family), 8), **axes}):
        inputs = typed(call.op, dtype, call.inputs)
        expected = reference(call.op, inputs, **call.attributes)
        shapes = [value.shape for value in expected]
        names = [f"in{i}" for i, array in enumerate(inputs) if array is not None]
        variants = [(shapes, name) for name in [*names, *(f"out{i}" for i in range(len(shapes)))]]
        variants += [(some, 0) for some in with_fewer_outputs(SPECS[call.op], shapes)]
        for some, shift in variants:
            found = run(device, call.op, inputs, some, shift, threads=1, **call.attributes)
            assert_right(call, dtype, found, expected, f"{call.op} {call.attributes} to {some}, misaligning {shift}")


def is_declaration(file):
    """Such a file's numbers are those of another library's interface."""
    return "_api." in file or file.startswith("vendor/")


def test_every_constant_is_in_a_table_or_listed_as_left_out():
    for table, dtype in itertools.product([*cpu.TABLES, *cuda.TABLES], FLOATS):
        rows_of(table, dtype)
    unread = {(file, name) for file, name in sources.numbers() - sources.READ if not is_declaration(file)}
    listed = [*NO_THRESHOLDS.items(), *OUT_OF_REACH.items()]
    assert unread == {(file, name) for file, names in listed for name in names.split()}


def test_every_operator_is_in_a_family():
    assert {call.op for family in FAMILIES for call in family()} == set(SPECS)
