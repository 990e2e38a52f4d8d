"""Every kernel once beyond 2^31 elements, on a GPU with 24 GB free. Results are compared on a sample of rows."""

import numpy as np
import pytest

from ort_ops.graph.registry import OPERATORS
from ort_ops.runtime import backends

if problem := backends.problem("cuda"):
    pytest.skip(problem, allow_module_level=True)
torch = pytest.importorskip("torch")
if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 24e9:
    pytest.skip("needs PyTorch with CUDA, and 24 GB of free GPU memory", allow_module_level=True)

from benchmarks.bound_node import BoundNode  # noqa: E402
from benchmarks.kernel_cases import Problem, Source  # noqa: E402

ROWS, WIDTH = 2**21, 1027
SOURCE = Source("cuda", torch.float16)
SPECS = {operator.name: operator for operator in OPERATORS.values()}
SAMPLE = torch.cat([torch.arange(0, ROWS, 997), torch.arange(ROWS - 9000, ROWS)])
LENGTHS = np.array([5, ROWS - 75, 0, 70])
OWNERS = np.repeat(np.arange(4), LENGTHS)


def run(op, inputs, *shapes, host=None):
    outputs = [torch.full(shape, torch.nan, dtype=torch.float16, device="cuda") for shape in shapes]
    names = tuple(f"out{index}" for index in range(len(shapes)))
    BoundNode(Problem(op, inputs, None, [], names, host_input=host), outputs, 1, "kernel")()
    assert max(tensor.numel() for tensor in (*inputs, *outputs)) > 2**31
    return outputs


def assert_close(actual, expected):
    assert (actual.double() - expected).abs().max() <= 2e-3 * expected.abs().max()


def sampled(tensor):
    return (tensor[SAMPLE] if len(tensor) == ROWS else tensor).double().cpu().numpy()


def column_sums(x, weights=None):
    chunks = (slice(start, start + 2**15) for start in range(0, len(x), 2**15))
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
