"""Every kernel once beyond 2^31 elements, on a GPU with 24 GB free. Results are compared on a sample of rows."""

import numpy as np
import pytest

from ort_ops.ir.table import OPERATORS
from ort_ops.runtime import backends

if problem := backends.problem("cuda"):
    pytest.skip(f"cuda: {problem}", allow_module_level=True)
torch = pytest.importorskip("torch")
if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 24e9:
    pytest.skip("hardware: needs PyTorch with CUDA, and 24 GB of free GPU memory", allow_module_level=True)

from benchmarks.bound_node import BoundNode  # noqa: E402
from benchmarks.kernel_cases import Problem, Source  # noqa: E402

ROWS, WIDTH = 2**21, 1027
SOURCE = Source("cuda", torch.float16)
SPECS = {operator.name: operator for operator in OPERATORS.values() if operator.has_kernels}
SAMPLE = torch.cat([torch.arange(0, ROWS, 997), torch.arange(ROWS - 9000, ROWS)])
LENGTHS = np.array([5, ROWS - 75, 0, 70])
OWNERS = np.repeat(np.arange(4), LENGTHS)


def run(op, inputs, *shapes, host=None, **attributes):
    outputs = [torch.full(shape, torch.nan, dtype=torch.float16, device="cuda") for shape in shapes]
    names = tuple(f"out{index}" for index in range(len(shapes)))
    BoundNode(Problem(op, inputs, None, [], names, attributes, host_input=host), outputs, 1, "kernel")()
    assert max(tensor.numel() for tensor in (*inputs, *outputs)) > 2**31
    return outputs


def assert_close(actual, expected):
    assert (actual.double() - expected).abs().max() <= 2e-3 * expected.abs().max()


def sampled(tensor):
    return (tensor[SAMPLE] if len(tensor) == ROWS else tensor).double().cpu().numpy()


def column_sums(x, weights=None):
    chunks = (slice(start, start + 2**13) for start in range(0, len(x), 2**13))
    return sum((x[each].double() * (1 if weights is None else weights[each])).sum(0) for each in chunks)


@pytest.mark.parametrize(
    ("op", "widths", "result_widths"),
    [
        ("SmoothL1Loss", [WIDTH, WIDTH], [1, WIDTH]),
        ("SmoothL1LossGrad", [1, WIDTH, WIDTH], [WIDTH]),
        ("ModifiedHuberLoss", [WIDTH, WIDTH], [WIDTH]),
        ("ModifiedHuberLossGrad", [WIDTH, WIDTH, WIDTH], [WIDTH]),
        ("ElementwiseMul", [WIDTH, 1], [WIDTH]),
    ],
)
def test_row_by_row(op, widths, result_widths):
    inputs, spec = [SOURCE.normal(ROWS, width) for width in widths], SPECS[op]
    if "Huber" in op:
        inputs[-1].gt_(0)
    arrays = [*map(sampled, inputs), *[None] * (len(spec.inputs) - len(inputs))]
    results = run(op, inputs, *((ROWS, width) for width in result_widths))
    for actual, expected in zip(results, spec.reference(*arrays, **spec.attributes), strict=False):
        assert_close(actual[SAMPLE].cpu(), torch.from_numpy(expected))


def test_multiply_gradient():
    d_out, x, y = SOURCE.normal(ROWS, WIDTH), SOURCE.normal(ROWS, WIDTH), SOURCE.normal(WIDTH)
    d_x, d_y = run("ElementwiseMulGrad", [d_out, x, y], x.shape, y.shape)
    assert_close(d_x[SAMPLE], d_out[SAMPLE].double() * y)
    assert_close(d_y, column_sums(d_out, x))


def test_sum_to_shape():
    x = SOURCE.normal(ROWS, WIDTH)
    assert_close(run("SumToShape", [x], (WIDTH,), host=np.array([WIDTH]))[0], column_sums(x))


@pytest.mark.parametrize("scale", [1, WIDTH])
def test_sequence_expand(scale):
    """With wide rows, and with more than 2^31 rows."""
    x, offsets = SOURCE.normal(4, WIDTH // scale), SOURCE.integers(np.append(0, LENGTHS.cumsum()) * scale)
    (out,) = run("SequenceExpand", [x, offsets], (ROWS * scale, WIDTH // scale))
    assert (out.view(ROWS, WIDTH)[SAMPLE] == x[OWNERS[SAMPLE]]).all()


@pytest.mark.parametrize("op", ["SequenceExpandGrad", "IndexAdd"])
def test_sums_of_rows(op):
    x, bounds = SOURCE.normal(ROWS, WIDTH), np.append(0, LENGTHS.cumsum())
    second, host = (bounds, None) if op == "SequenceExpandGrad" else (OWNERS, np.array(4))
    (sums,) = run(op, [x, SOURCE.integers(second)], (4, WIDTH), host=host)
    for index in (0, 1, 3):
        assert_close(sums[index], column_sums(x[bounds[index] : bounds[index + 1]]))
    assert not sums[2].any()


def ragged(scale):
    """Wide rows, or more than 2^31 rows of one element. Sequence 1 is a giant, and 3 lies beyond 2^31 elements."""
    x, bounds = SOURCE.normal(ROWS * scale, WIDTH // scale), np.append(0, LENGTHS.cumsum()) * scale
    return x, SOURCE.integers(bounds), [slice(*bounds[index : index + 2]) for index in range(4)]


def long_sums(x, weights=None):
    if x.shape[1] > 1:
        return column_sums(x, weights)
    return column_sums(x.view(-1, WIDTH), None if weights is None else weights.view(-1, WIDTH)).sum(0, keepdim=True)


@pytest.mark.parametrize("scale", [1, WIDTH])
def test_sequence_pool(scale):
    x, offsets, rows = ragged(scale)
    x.add_(1)
    shape, d_out = (4, x.shape[1]), SOURCE.normal(4, x.shape[1]).abs() + 4000
    x[rows[1].stop - 9], x[-9] = 20, 30
    formulas = {
        "mean": lambda part: long_sums(part) / len(part),
        "max": lambda part: part.amax(0),
        "last": lambda part: part[-1],
    }
    for mode, formula in formulas.items():
        (out,) = run("SequencePool", [x, offsets], shape, mode=mode)
        for index in (0, 1, 3):
            assert_close(out[index], formula(x[rows[index]]))
    for op, inputs, options, back in [
        ("SequenceMaxGrad", [d_out, x, offsets], {}, 9),
        ("SequencePoolGrad", [d_out, offsets], {"host": np.array(len(x)), "mode": "last"}, 1),
    ]:
        (d_x,) = run(op, inputs, x.shape, **options)
        for index in (1, 3):
            assert (d_x[rows[index].stop - back] == d_out[index]).all()
            assert (long_sums(d_x[rows[index]]) == d_out[index]).all()
        del d_x


@pytest.mark.parametrize("scale", [1, WIDTH])
def test_sequence_softmax(scale):
    x, offsets, rows = ragged(scale)
    x[rows[1].stop - 9] = 21 if scale > 1 else 14  # a share that float16 can hold
    (out,) = run("SequenceSoftmax", [x, offsets], x.shape)
    ends = {index: slice(rows[index].stop - 20, rows[index].stop) for index in (1, 3)}
    for index, end in ends.items():
        powers = sum(chunk.double().exp().sum(0) for chunk in x[rows[index]].split(2**13 * scale))
        torch.testing.assert_close(out[end].double(), x[end].double().exp() / powers, rtol=2e-3, atol=1e-7)
    del x
    (d_x,) = run("SequenceSoftmaxGrad", [out, out, offsets], out.shape)
    for index, end in ends.items():
        expected = out[end].double() * (out[end] - long_sums(out[rows[index]], out[rows[index]]))
        torch.testing.assert_close(d_x[end].double(), expected, rtol=2e-3, atol=1e-7)


@pytest.mark.parametrize("repeats", [1, [2, 1, 5, 3]], ids=str)
def test_sequence_repeat(repeats):
    x, offsets, rows = ragged(WIDTH)
    counts, others = np.broadcast_to(repeats, 4), [offsets, SOURCE.integers(np.array(repeats))]
    sizes = (counts * LENGTHS * WIDTH).tolist()
    (out,) = run("SequenceRepeat", [x, *others], (sum(sizes), 1))
    ends = {index: x[rows[index]][-(2**20) :].clone() for index in (0, 1, 3)}
    for index, end in ends.items():
        assert all(torch.equal(copy[-len(end) :], end) for copy in out.split(sizes)[index].chunk(int(counts[index])))
    del x
    (d_x,) = run("SequenceRepeatGrad", [out, *others], (ROWS * WIDTH, 1), host=np.array(ROWS * WIDTH))
    for index, end in ends.items():
        assert torch.equal(d_x[rows[index]][-len(end) :], end * int(counts[index]))
