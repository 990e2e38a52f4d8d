"""From PyTorch into our operators: `ort_ops.torch` and `ort_ops.fuse`."""

import onnx
import pytest

import ort_ops
from ort_ops import fuse
from ort_ops.cli import main
from tests.ops.cases import all_cases
from tests.ops.test_operators import feeds_of, reference
from tests.support import assert_close, run

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

from torch.nn import functional  # noqa: E402

import ort_ops.torch as ours  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
EXPORTERS = ["dynamo", "torchscript"]
FUNCTIONS = {
    "SmoothL1Loss": ours.smooth_l1_loss,
    "ModifiedHuberLoss": ours.modified_huber_loss,
    "ElementwiseMul": ours.elementwise_mul,
    "SequenceExpand": ours.sequence_expand,
    "SequencePool": ours.sequence_pool,
    "SequenceSoftmax": ours.sequence_softmax,
    "SequenceRepeat": lambda *inputs: ours.sequence_repeat(*inputs)[0],
}
CASES = [case for case in all_cases() if case.op in FUNCTIONS]


def tensors(case):
    return [
        None if array is None else torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in case.inputs
    ]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_eager_functions_match_the_reference(case):
    def function(*inputs):
        return FUNCTIONS[case.op](*inputs, **case.attributes)

    if case.error is not None:
        with pytest.raises(ort_ops.Error) as raised:
            function(*tensors(case))
        assert str(raised.value).endswith(case.error)
        return
    assert_close(function(*tensors(case)).detach().numpy(), reference(case, feeds_of(case))["Out"], 1e-6)
    if case.smooth and case.inputs[0].size:
        assert torch.autograd.gradcheck(function, tensors(case))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


def batch(rows, second):
    generator = torch.Generator().manual_seed(rows)
    a, counts = torch.randn(rows, 3, generator=generator) * 2, torch.arange(rows) * 2 % 3
    return a, {"floats": torch.randn(rows, 3, generator=generator), "labels": (a.roll(1) > 0).long(), "counts": counts}[
        second
    ]


def export(function, second, exporter, path, dynamic=True):
    options = (
        {"dynamic_shapes": ({0: "n"}, {0: "n"})}
        if exporter == "dynamo"
        else {"dynamic_axes": {"a": {0: "n"}, "b": {0: "n"}}}
    )
    options = {"dynamo": exporter == "dynamo", "verbose": False, **(options if dynamic else {})}
    torch.onnx.export(Module(function), batch(4, second), path, input_names=["a", "b"], output_names=["y"], **options)
    return path


def our_nodes(model):
    return [node.op_type for node in model.graph.node if node.domain == "ai.ort_ops"]


def assert_like_pytorch(model, function, second, rows):
    """The result and its gradient, at another batch size than the exported one."""
    onnx.checker.check_model(model, full_check=True)
    a, b = batch(rows, second)
    expected = function(a.requires_grad_(), b)
    seed = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    feeds = {"a": a.detach().numpy(), "b": b.numpy(), "y_grad": seed.numpy()}
    gradient = ort_ops.grad(model, wrt="a", output_grad=True)
    found = run(gradient, {entry.name: feeds[entry.name] for entry in gradient.graph.input}, "auto")
    assert_close(found["y"], expected.detach().numpy(), 1e-5)
    assert_close(found["a_grad"], torch.autograd.grad(expected, a, seed)[0].numpy(), 1e-5)


def bounds(counts):
    return functional.pad(counts.cumsum(0), (1, 0))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    ("op", "second", "function"),
    [
        ("SmoothL1Loss", "floats", lambda a, b: ours.smooth_l1_loss(a.tanh(), b, None, b * b, sigma=2).mean()),
        ("ModifiedHuberLoss", "labels", ours.modified_huber_loss),
        ("ElementwiseMul", "floats", lambda a, b: ours.elementwise_mul(a, b.sum(1), axis=0)),
        ("SequenceExpand", "counts", lambda a, b: ours.sequence_expand(a, bounds(b)) * 2),
        ("SequenceExpand", "counts", lambda a, b: ours.sequence_expand(a, bounds(torch.ones_like(b)), a)),
    ],
)
def test_export_writes_our_nodes(op, second, function, exporter, tmp_path):
    path = export(function, second, exporter, tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert our_nodes(onnx.load(path)) == [op]
    assert not {"Where", "Loop", "Abs"} & {node.op_type for node in onnx.load(path).graph.node}
    assert_like_pytorch(fuse(path), function, second, rows=6)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_export_writes_the_ragged_nodes(exporter, tmp_path):
    def function(a, b):
        rows, offsets = ours.sequence_repeat(ours.sequence_expand(a, bounds(b)).sin().cumsum(0), bounds(b), 2)
        return ours.sequence_pool(ours.sequence_softmax(rows, offsets), offsets, mode="max", pad_value=3)

    path = export(function, "counts", exporter, tmp_path / "model.onnx")
    assert our_nodes(onnx.load(path)) == ["SequenceExpand", "SequenceRepeat", "SequenceSoftmax", "SequencePool"]
    assert not {"Where", "Loop", "ScatterElements"} & {node.op_type for node in onnx.load(path).graph.node}
    assert_like_pytorch(fuse(path), function, "counts", rows=6)


def test_eager_maximum_sends_its_gradient_to_the_first_of_equals():
    x = torch.tensor([1.0, 3, 3, 2, torch.nan, torch.nan], requires_grad=True)
    ours.sequence_pool(x, torch.tensor([0, 3, 3, 6]), mode="max").sum().backward()
    assert x.grad.tolist() == [0, 1, 0, 0, 1, 0]


def spelled(a, b, beta=0.25, half=0.5, power=2):
    size = (a - b).abs()
    return torch.where(size < beta, half * size**power / beta, size - 0.5 * beta)


def spelled_huber(a, b):
    diff = a - b
    return torch.where(diff.abs() > 1.5, 1.5 * (torch.abs(a - b) - 0.75), diff * diff / 2).sum(1)


@pytest.mark.parametrize(
    ("exporter", "function", "summary"),
    [
        ("dynamo", functional.smooth_l1_loss, "the mean of SmoothL1Loss with beta 1"),
        (
            "dynamo",
            lambda a, b: functional.smooth_l1_loss(a, b, beta=0.3, reduction="none"),
            "SmoothL1Loss with beta 0.3",
        ),
        (
            "dynamo",
            lambda a, b: functional.huber_loss(a, b, "sum", 2.0),
            "the sum of SmoothL1Loss with beta 2, times 2",
        ),
        *((exporter, spelled, "SmoothL1Loss with beta 0.25") for exporter in EXPORTERS),
        *((exporter, spelled_huber, "SmoothL1Loss with beta 1.5, times 1.5") for exporter in EXPORTERS),
    ],
)
def test_losses_are_fused(exporter, function, summary, tmp_path):
    changes = []
    model = fuse(export(function, "floats", exporter, tmp_path / "model.onnx"), report=changes.append)
    assert [change.split(": ")[1] for change in changes] == [summary]
    assert our_nodes(model) == ["SmoothL1Loss"]
    assert not {"Where", "Abs"} & {node.op_type for node in model.graph.node}
    assert_like_pytorch(model, function, "floats", rows=6)


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    "function", [lambda a, b: a.sin().repeat_interleave(b + 1, 0), lambda a, b: a.repeat_interleave(3, 0)]
)
def test_repeats_are_fused(function, exporter, dynamic, tmp_path):
    model = fuse(export(function, "counts", exporter, tmp_path / "model.onnx", dynamic))
    assert our_nodes(model) == ["SequenceExpand"]
    assert_like_pytorch(model, function, "counts", rows=6 if dynamic else 4)


@pytest.mark.parametrize(
    ("second", "function"),
    [
        ("floats", lambda a, b: spelled(a, b, half=0.501)),
        ("floats", lambda a, b: spelled(a, b, power=3)),
        ("floats", lambda a, b: spelled(a, b[:, :1])),
        ("floats", lambda a, b: torch.where((a - b).abs() < 1, 0.5 * (a - b) ** 2, (a - b) - 0.5)),
        ("floats", lambda a, b: torch.where((a - b).abs() < 2, 0.5 * (a - b) ** 2, (a - b).abs() - 0.5)),
        ("floats", lambda a, b: torch.where((a - b).abs() > 1, 0.5 * (a - b) ** 2, (a - b).abs() - 0.5)),
        ("floats", lambda a, b: torch.where((a - b).abs() < 1, 0.5 * (a + b) ** 2, (a - b).abs() - 0.5)),
        ("counts", lambda a, b: a.repeat_interleave(2, 1)),
        ("counts", lambda a, b: a[None].expand(2, -1, -1).reshape(-1, 3)),
        ("counts", lambda a, b: a.T.repeat_interleave(b, 1)),
    ],
)
def test_near_misses_are_left_alone(second, function, tmp_path):
    changes = []
    model = fuse(export(function, second, "torchscript", tmp_path / "model.onnx", dynamic=False), report=changes.append)
    assert (changes, our_nodes(model)) == ([], [])


def test_a_repeat_with_one_detail_changed_is_left_alone(tmp_path):
    model = onnx.load(export(lambda a, b: a.repeat_interleave(b, 0), "counts", "dynamo", tmp_path / "model.onnx"))
    assert our_nodes(fuse(model)) == ["SequenceExpand"]
    (cumulative,) = (node for node in model.graph.node if node.op_type == "CumSum")
    next(attribute for attribute in cumulative.attribute if attribute.name == "exclusive").i = 1
    assert our_nodes(fuse(model)) == []


def test_the_fuse_command_says_what_it_changed(tmp_path, capsys):
    before, after = str(export(spelled, "floats", "torchscript", tmp_path / "model.onnx")), str(tmp_path / "fused.onnx")
    assert main(["fuse", before, "-o", after]) == 0
    assert main(["fuse", after, "-o", before]) == 0
    assert capsys.readouterr().out == "'y': SmoothL1Loss with beta 0.25\nNo pattern was found.\n"
    assert our_nodes(onnx.load(after)) == ["SmoothL1Loss"]
