"""Layers that are restated in our operators, as PyTorch exports them, against its gradients."""

import warnings

import numpy as np
import pytest

import ort_ops
from tests.helpers import normal
from tests.support import assert_close

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class After(nn.Module):
    """A function of a layer, of its output, and of any further modules."""

    def __init__(self, layer, function=lambda y: y, *more):
        super().__init__()
        self.layer, self.function, self.more = layer, function, nn.ModuleList(more)

    def forward(self, x):
        return self.function(self.layer(x), *self.more)


def neighbours(y):
    targets = (torch.arange(y.shape[0]) * 7 % 3)[:, None].expand_as(y)
    return y.new_zeros(4, y.shape[1]).scatter_add(0, targets, y)


def messages(y):
    edges = torch.arange(3 * y.shape[0])
    sources, targets = edges * 7 % y.shape[0], (edges * edges % y.shape[0])[:, None].expand(-1, 8)
    return torch.zeros_like(y).scatter_add(0, targets, y.tanh()[sources])


def relative(y):
    places = (torch.arange(y.shape[2])[:, None] * 3 + torch.arange(5)) % 13
    return y.gather(3, places.expand(y.shape[0], 7, -1, -1))


def chosen_tokens(y):
    places = (torch.arange(y.shape[0])[:, None] + torch.arange(4) ** 2) % 11
    return y.gather(1, places[..., None].expand(-1, -1, 8))


def attended(y):
    q, k, v = (part.reshape(-1, 11, 2, 13).transpose(1, 2) for part in y.split(26, -1))
    return ((q @ k.transpose(2, 3) / 4).softmax(-1) @ v).transpose(1, 2)


def resized(**options):
    return After(nn.Conv2d(8, 8, 1), lambda y: functional.interpolate(y, **options))


IMAGE, SERIES = (3, 8, 10, 13), (3, 11, 6)
# The module, its input's shape, the operator of ours that it needs, and the standard one that must be gone.
LAYERS = {
    "lstm": (lambda: After(nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), lambda y: y[0].sum() + y[1][0] * y[1][1]), SERIES, "RecurrenceGrad", "Scan"),
    "gru": (lambda: After(nn.GRU(6, 8, 2, bidirectional=True), lambda y: y[0].sum() * y[1]), SERIES, "RecurrenceGrad", "Scan"),
    "transposed": (lambda: After(nn.Conv2d(8, 8, 1), lambda y, up: up(y), nn.ConvTranspose2d(8, 12, 3, (2, 3), 1, (1, 2), groups=2)), IMAGE, "Conv2dTransposed", "ConvTranspose"),
    "transposed-1d": (lambda: nn.ConvTranspose1d(11, 5, 4, 2, 1, dilation=2), SERIES, "Conv2dTransposed", "ConvTranspose"),
    "volume": (lambda: After(nn.Conv3d(4, 6, 1), lambda y, conv: conv(y), nn.Conv3d(6, 8, (3, 2, 3), (2, 1, 2), (2, 1, 0), (2, 1, 1), 2)), (2, 4, 9, 5, 7), "Conv2dGrad", "Conv"),
    "causal": (lambda: After(nn.Conv1d(11, 8, 1), lambda y, conv: conv(functional.pad(y, (4, 0))), nn.Conv1d(8, 8, 3, dilation=2, groups=8)), SERIES, "Conv2dGrad", "Conv"),
    "average": (lambda: After(nn.Conv2d(8, 8, 1), nn.AvgPool2d(3, 2, 1, count_include_pad=False)), IMAGE, "Conv2dGrad", "AveragePool"),
    "wide-average": (lambda: After(nn.Conv2d(8, 8, 1), nn.AvgPool2d((1280, 9), (1280, 2), ceil_mode=True)), IMAGE, "Region", "ConvTranspose"),
    "nearest": (lambda: resized(scale_factor=(2, 3)), IMAGE, "Region", "Resize"),
    "bilinear": (lambda: resized(scale_factor=4, mode="bilinear"), IMAGE, "Region", "IndexAdd"),
    "corners": (lambda: resized(size=(31, 4), mode="bilinear", align_corners=True), IMAGE, "Region", "Resize"),
    "group-norm": (lambda: After(nn.Conv2d(8, 12, 1), lambda y, norm: norm(y).tanh(), nn.GroupNorm(3, 12)), IMAGE, "Region", "InstanceNormalization"),
    "strided": (lambda: After(nn.Conv2d(8, 8, 1), lambda y: y[:, :, 1::2, ::3]), IMAGE, "Region", "IndexAdd"),
    "flipped": (lambda: After(nn.Conv2d(8, 8, 1), lambda y: y.flip(2, 3)[..., 2:]), IMAGE, "Region", "GatherSum"),
    "mirrored": (lambda: After(nn.Conv2d(8, 8, 1), lambda y: functional.pad(y, (3, 1, 2, 4), "reflect").tanh()), IMAGE, "Region", "Tanh"),
    "edges": (lambda: After(nn.Conv2d(8, 8, 1), nn.ReplicationPad2d((3, 0, 0, 0))), IMAGE, "Region", "Pad"),
    "rnn": (lambda: After(nn.RNN(6, 8, batch_first=True), lambda y: y[0].tanh()), SERIES, "Region", "Tanh"),
    "relative": (lambda: After(nn.Conv2d(8, 8, 1), relative), IMAGE, "Region", "GatherElements"),
    "chosen-tokens": (lambda: After(nn.Linear(6, 8), chosen_tokens), SERIES, "Region", "GatherElements"),
    "odd-heads": (lambda: After(nn.Linear(6, 78), attended), SERIES, "FusedAttentionGrad", "BatchProduct"),
    "stacks": (lambda: After(nn.Linear(6, 8), lambda y: (y @ y.transpose(1, 2)).tanh() @ y), SERIES, "BatchProduct", "MatMul"),
    "scatter": (lambda: After(nn.Linear(6, 8), neighbours), (20, 6), "IndexAdd", "ScatterElements"),
    "messages": (lambda: After(nn.Linear(6, 8), messages), (20, 6), "GatherSum", "IndexAdd"),
}  # fmt: skip


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_are_pytorchs(name, precision, device_backend, tmp_path):
    build, shape, needed, gone = LAYERS[name]
    torch.manual_seed(0)
    module, x = build(), torch.randn(shape)
    for weight in module.parameters():
        weight.data += torch.randn_like(weight) / 10
    with warnings.catch_warnings(action="ignore"):
        free = {"x": [0, 2] if len(shape) > 3 else [0]}
        torch.onnx.export(
            module, (x,), tmp_path / "m.onnx", dynamo=False, input_names=["x"], dynamic_axes=free, opset_version=18
        )
    options = {"loss": lambda y, target: y * target, "optimizer": ort_ops.optim.SGD(1.0), "precision": precision}
    one = ort_ops.Trainer(tmp_path / "m.onnx", device_backend, **options)
    target = torch.randn_like(y := module(x))
    (y * target).mean().backward()
    one.step({"x": x.numpy(), "target": target.numpy()})
    torch.optim.SGD(module.parameters(), 1.0).step()
    # The exporter reorders a recurrent layer's weights, so they are compared through what the model gives.
    found = ort_ops.session(one.export(), "standard").run(None, {"x": x.numpy()})[0]
    change = (module(x) - y).detach().numpy()
    assert np.abs(change).max() > 1e-3
    assert_close(found - y.detach().numpy(), change, 1e-3 if precision == "float32" else 0.05)
    kinds = {node.op_type for node in one._stepper.state.variants.made[0].g.nodes}
    assert needed in kinds and gone not in kinds


@pytest.mark.parametrize("cut", [[], [2], [np.array([1, 3, 1])]], ids=["unbind", "chunk", "split"])
def test_sequences_of_a_fixed_length_become_tensors(cut, device_backend):
    g, weight = ort_ops.Builder(), normal(3, 5)
    parts = g.SplitToSequence(g.input("x", "float32", ["n", 3]) @ g.weight("w", weight), *cut, axis=1, keepdims=0)
    chosen = g.SequenceInsert(g.SequenceConstruct(g.Tanh(g.SequenceAt(parts, -1))), g.SequenceAt(parts, 1))
    model = g.model(loss=g.Exp(g.ConcatFromSequence(chosen, axis=1, new_axis=int(not cut))).mean())
    one = ort_ops.Trainer(model, device_backend, loss=None, optimizer=ort_ops.optim.SGD(1.0))
    one.step({"x": (x := normal(4, 3))})
    held = torch.tensor(weight, requires_grad=True)
    pieces = (torch.tensor(x) @ held).split(np.array(*cut or [1]).tolist(), 1)
    torch.cat([pieces[-1].tanh(), pieces[1]], 1).exp().mean().backward()
    assert_close(weight - one.weights()["w"], held.grad.numpy(), 1e-5)
    assert not any("Sequence" in node.op_type for node in one._stepper.state.variants.made[0].g.nodes)


@pytest.mark.parametrize(
    "pool",
    [nn.AvgPool2d(1280, ceil_mode=True), *(nn.AvgPool2d(3, 2, pad, True, counts) for pad in (0, 1) for counts in (False, True))],
    ids=repr,
)  # fmt: skip
def test_averages_that_round_up_on_images_of_one_size(pool, device_backend):
    g, x = ort_ops.Builder(20), normal(2, 8, 10, 13)
    window = {name: [getattr(pool, own)] * 2 for name, own in (("kernel_shape", "kernel_size"), ("strides", "stride"))}
    image = g.input("x", "float32", ["n", 8, 10, 13]) * g.weight("w", np.ones(x.shape[1:], np.float32))
    y = g.AveragePool(
        image, **window, pads=[pool.padding] * 4, ceil_mode=1, count_include_pad=int(pool.count_include_pad)
    )
    one = ort_ops.Trainer(g.model(loss=(y * y).sum()), device_backend, loss=None, optimizer=ort_ops.optim.SGD(1.0))
    weight = torch.ones(x.shape[1:], requires_grad=True)
    (loss := pool(torch.tensor(x) * weight).square().sum()).backward()
    assert_close(np.array(float(one.step({"x": x}))), loss.detach().numpy(), 1e-5)
    assert_close(1 - one.weights()["w"], weight.grad.numpy(), 1e-3)
    assert "AveragePool" not in {node.op_type for node in one._stepper.state.variants.made[0].g.nodes}
