"""Recognised attention gives the values and gradients of the graph that spelled it out."""

import io
from collections import Counter

import numpy as np
import pytest

import ort_ops
from ort_ops.ir.idioms import arange, shape_of, size_of
from ort_ops.ir.redundancy import eliminate_common_subexpressions
from ort_ops.ir.value import live_nodes
from ort_ops.onnx_io import files
from ort_ops.ops.seeded_dropout import SEEDED_DROPOUT, draw_keys
from ort_ops.passes.program import import_model
from ort_ops.passes.recognise import recognise
from tests.support import assert_close, run

LOWEST = float(np.finfo(np.float32).min)
BATCH, LENGTH, HEADS, SIZE = 3, 4, 4, 4  # equal sizes let a wrong axis run, and so show
WIDTH = HEADS * SIZE


class Parts:
    """Inputs, and the pieces that exporters make attention from."""

    def __init__(self, dtype):
        self.g, self.dtype, self.feeds = ort_ops.Builder(opset=23), dtype, {}
        self.random = np.random.default_rng(0)

    def input(self, *shape):
        name = f"x{len(self.feeds)}"
        sizes = [{"batch": BATCH, "length": LENGTH, "one": 1}.get(size, size) for size in shape]
        self.feeds[name] = self.random.normal(size=sizes).astype(self.dtype)
        return self.g.input(name, self.dtype, shape)

    def tokens(self, width=WIDTH):
        return self.input("batch", "length", width)

    def heads(self, x=None, order=(0, 2, 1, 3)):
        x = self.tokens() if x is None else x
        return x.reshape(shape_of(x, 0, 2), -1, SIZE).transpose(*order)

    def scores(self, q=None, k=None):
        return self.heads(q) @ self.heads(k, (0, 2, 3, 1))

    def visible(self):
        """Causal and padded on the left, so that some rows see nothing."""
        if "kept" not in self.feeds:
            self.feeds["kept"] = np.arange(LENGTH) >= np.arange(BATCH)[:, None]
            self.g.input("kept", "bool", ["batch", "length"])
        return self.causal(self.g.inputs["kept"]) & self.g.inputs["kept"][:, None, None]

    def causal(self, like):
        places = arange(size_of(like, 1))
        return places <= places[:, None]

    def bias(self, hidden=LOWEST):
        return self.g.Where(self.visible(), self.number(0), hidden)

    def number(self, value):
        return self.g.constant(value, self.dtype)

    def guarded(self, scores, stand_in=0):
        weights = self.g.Softmax(scores)
        return self.g.Where(self.g.IsNaN(weights), stand_in, weights)

    def mixed(self, weights, v=None):
        out = (weights @ self.heads(v)).transpose(0, 2, 1, 3)
        return out.reshape(shape_of(out, 0, 2), -1)

    def finish(self, scores, v=None):
        return self.mixed(self.g.Softmax(scores), v)


def dynamo(p, hidden=LOWEST):
    q, k, v = p.g.node("Split", [p.tokens(3 * WIDTH)], {"axis": 2, "num_outputs": 3}, 3).outputs
    k = p.heads(k)
    k = k.reshape(-1, shape_of(k, 2)).transpose(0, 2, 1).reshape(shape_of(k, 0, 2), SIZE, size_of(k, 2))
    return p.mixed(p.guarded((p.heads(q) * 0.5) @ (k * 0.75) + p.bias(hidden)), v)


def sliced(p, order=(0, 1, 2)):
    whole = p.tokens(3 * WIDTH)
    q, k, v = (whole[:, :, index * WIDTH : (index + 1) * WIDTH] for index in order)
    return p.finish(p.scores(q, k), v)


def unbound(p, order=(0, 1, 2)):
    whole = p.tokens(3 * WIDTH)
    stack = whole.reshape(shape_of(whole, 0, 2), 3, HEADS, SIZE).transpose(2, 0, 3, 1, 4)
    q, k, v = (stack[index] for index in order)
    return (p.g.Softmax(q @ k.transpose(0, 1, 3, 2)) @ v).transpose(0, 2, 1, 3)


def filled_then_added(p):
    bias = p.bias()
    return p.finish(p.g.Where(p.causal(p.g.inputs["kept"]), p.scores() / 3, LOWEST) + bias)


def grouped(p, axis=2):
    def repeated(x):
        sizes = [size_of(x, 0), 2, 2, size_of(x, 2), SIZE]
        return p.g.Expand(p.g.Unsqueeze(x, [axis]), p.g.vector(*sizes)).reshape(sizes[0], HEADS, *sizes[3:])

    q, k, v = p.g.Sin(p.heads()), p.g.Sin(p.heads(p.tokens(2 * SIZE))), p.heads(p.tokens(2 * SIZE))
    return p.g.Softmax(q @ repeated(k).transpose(0, 1, 3, 2)) @ repeated(v)


def rank_3(p):
    scores = p.tokens() @ p.tokens().transpose(0, 2, 1) * 0.25
    return p.g.Softmax(scores + p.input("batch", 1, "length")) @ p.tokens(3)


def two_layers(p):
    return p.finish(p.scores(p.finish(p.scores() + p.bias())) + p.bias())


def stretched_by_the_mask(p):
    """Sizes that turn out to be 1 when the model runs."""
    q, k = (p.input("one", "one", WIDTH) for _ in "qk")
    return p.finish(p.scores(q, k) + p.input("batch", 1, "length", "length"), p.input("one", "length", WIDTH)) + q * k


def weights_read_twice(p):
    weights = p.g.Softmax(p.scores())
    return p.mixed(weights) + weights.sum()


def dropped(p, ratio):
    step, ratio = p.g.constant(3), p.g.constant(ratio, "float64")
    return p.mixed(SEEDED_DROPOUT(p.guarded(p.scores() + p.bias(-np.inf)), step, ratio, keys=draw_keys(0, 0))[0])


def standard(p, **attributes):
    inputs = [p.tokens(), p.tokens(2 * SIZE), p.tokens(2 * SIZE)]
    return p.g.Attention(*inputs, q_num_heads=HEADS, kv_num_heads=2, **attributes)


CLEAN = {"FusedAttention": 1, "Transpose": 0, "Split": 0, "RowSoftmax": 0, "Slice": 0, "Expand": 0}
FUSED, LEFT = {"FusedAttention": 1}, {"FusedAttention": 0}
PATTERNS = {
    "dynamo": (dynamo, CLEAN),
    "dynamo-with-infinity": (lambda p: dynamo(p, -np.inf), CLEAN),
    "bert": (lambda p: p.finish(p.bias(-1e4 / 512) + p.scores() / p.g.Sqrt(p.number(8))), CLEAN),
    "learned-bias": (lambda p: p.finish((p.scores() + p.input(HEADS, "length", "length")) * 0.5), CLEAN),
    "masked-fill": (lambda p: p.finish(p.g.Where(~p.visible(), -1e9, p.scores())), CLEAN),
    "filled-then-added": (filled_then_added, CLEAN),
    "sliced": (sliced, CLEAN),
    "sliced-in-another-order": (lambda p: sliced(p, (1, 0, 2)), FUSED),
    "unbound": (unbound, CLEAN),
    "unbound-in-another-order": (lambda p: unbound(p, (2, 1, 0)), FUSED),
    "grouped": (grouped, {**FUSED, "Expand": 0}),
    "tiled-not-grouped": (lambda p: grouped(p, axis=1), FUSED),
    "keys-not-transposed": (lambda p: p.g.Softmax(p.heads() @ p.heads()) @ p.heads(), FUSED),
    "rank-3": (rank_3, CLEAN),
    "two-layers": (two_layers, {"FusedAttention": 2, "AttentionSpans": 1}),
    "dropout": (lambda p: dropped(p, np.float32(0.1)), {**CLEAN, "SeededDropout": 0}),
    "dropout-of-a-float64-ratio": (lambda p: dropped(p, 0.1), LEFT),
    "standard-causal": (lambda p: standard(p, is_causal=1), CLEAN),
    "standard-in-heads": (lambda p: p.g.Attention(p.heads(), p.heads(), p.heads(), p.visible(), scale=0.3), FUSED),
    "standard-capped": (lambda p: standard(p, softcap=1.0), LEFT),
    "softmax-over-queries": (lambda p: p.mixed(p.g.Softmax(p.scores(), axis=2)), LEFT),
    "guard-gives-ones": (lambda p: p.mixed(p.guarded(p.scores() + p.bias(-np.inf), 1)), LEFT),
    "learned-scale": (lambda p: p.finish(p.scores() * p.input()), LEFT),
    "divided-by-scores": (lambda p: p.finish(0.01 / p.scores()), LEFT),
    "one-query-for-the-batch": (lambda p: p.finish(p.scores(p.input(1, "length", WIDTH))), FUSED),
    "stretched-by-the-mask": (stretched_by_the_mask, FUSED),
    "heads-from-the-mask": (
        lambda p: p.finish(p.scores(p.tokens(SIZE), p.tokens(SIZE)) + p.input(2, 1, 1), p.tokens(SIZE)),
        LEFT,
    ),
    "wide-head": (lambda p: p.g.Softmax(p.tokens(136) @ p.tokens(136).transpose(0, 2, 1)) @ p.tokens(), LEFT),
    "weights-read-twice": (weights_read_twice, LEFT),
}


def recognised(model):
    """The model after recognition, and how often it has each operator other than to read a shape."""
    program = import_model(files.load(model))
    outputs = list(program.outputs.values())
    recognise(program.builder)
    eliminate_common_subexpressions(program.builder)
    needed, counts = set(outputs), Counter()
    for node in reversed(live_nodes(program.builder.nodes, outputs)[0]):
        if node.op_type != "Shape" and not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            counts[node.op_type] += node.output.dtype.is_floating_point() or node.op_type == "AttentionSpans"
    return files.deliver(program.export(program.outputs), None), counts


def values_and_gradients(model, feeds, backend):
    wrt = [name for name, array in feeds.items() if array.dtype.kind == "f"]
    g = import_model(files.load(model))
    y = g.outputs["y"]
    weighted = g.builder.Sin(y.astype("float32") * 3).astype(y) if y.dtype.name != "DOUBLE" else y * y * y
    both = files.deliver(g.export({"y": y, "weighted": weighted}), None)
    return run(ort_ops.grad(both, of="weighted", wrt=wrt), feeds, backend)


def check(pattern, expected_counts, backend, dtype="float32", tolerance=2e-5):
    parts = Parts(dtype)
    model = parts.g.model(y=pattern(parts))
    fused, counts = recognised(model)
    assert {name: counts[name] for name in expected_counts} == expected_counts
    if counts["FusedAttention"]:
        expected = values_and_gradients(model, parts.feeds, "standard")
        for name, actual in values_and_gradients(fused, parts.feeds, backend).items():
            assert np.isfinite(actual).all()
            assert_close(actual, expected[name], tolerance, name)


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns_keep_their_values_and_gradients(name, device_backend):
    check(*PATTERNS[name], device_backend)


@pytest.mark.parametrize("name", ["dynamo-with-infinity", "dropout", "grouped"])
def test_the_decomposition_keeps_them_too(name):
    check(*PATTERNS[name], "standard")


def test_a_float64_scale_keeps_its_precision(device_backend):
    check(lambda p: p.finish(p.scores() / 3), FUSED, device_backend, "float64", 1e-12)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_model_takes_the_step_that_pytorch_takes(device_backend):
    torch = pytest.importorskip("torch")
    nn, functional = torch.nn, torch.nn.functional

    class Block(nn.Module):
        """Causal attention, then attention over what is not padding."""

        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

        def forward(self, x, kept):
            for layer, options in [
                (self.first, {"is_causal": True}),
                (self.second, {"attn_mask": kept[:, None, None]}),
            ]:
                heads = (part.view(*x.shape[:2], HEADS, SIZE).transpose(1, 2) for part in layer(x).split(WIDTH, 2))
                x = functional.scaled_dot_product_attention(*heads, **options).transpose(1, 2).reshape(x.shape)
            return x

    torch.manual_seed(0)
    module, file = Block(), io.BytesIO()
    x, target, kept = (
        torch.randn(3, 5, WIDTH),
        torch.randn(3, 5, WIDTH),
        torch.arange(5) < torch.tensor([[5], [2], [3]]),
    )
    axes = {name: {0: "batch", 1: "length"} for name in ("x", "kept")}
    torch.onnx.export(module, (x, kept), file, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    assert recognised(file.getvalue())[1]["FusedAttention"] == 2
    trainer = ort_ops.Trainer(file.getvalue(), device_backend, loss="mse", optimizer="sgd", lr=10.0)
    batch = {"x": x.numpy(), "kept": kept.numpy(), "target": target.numpy()}
    optimizer = torch.optim.SGD(module.parameters(), lr=10.0)
    for _ in range(3):
        optimizer.zero_grad()
        loss = functional.mse_loss(module(x, kept), target)
        loss.backward()
        optimizer.step()
        assert float(trainer.step(batch)) == pytest.approx(loss.item(), rel=1e-4)
