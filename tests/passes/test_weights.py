"""What trains, and what is shared."""

import io
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ort_ops
from tests.helpers import classification, initializers, loss_and_gradients, network, normal, predict, trainer
from tests.support import parse

POSITIONS = np.arange(4)[:, None]
FREQUENCIES = 100 ** -(np.arange(4) / 4)


def around(op_type, name, array):
    """`op(x * real, <name>)`, with no hint from an exporter."""
    tensors = [numpy_helper.from_array(np.array(a, np.float32), n) for n, a in (("real", normal(4)), (name, array))]
    nodes = [helper.make_node("Mul", ["x", "real"], ["h"]), helper.make_node(op_type, ["h", name], ["y"])]
    x, y = (helper.make_tensor_value_info(each, onnx.TensorProto.FLOAT, [4, 4]) for each in "xy")
    return helper.make_model(
        helper.make_graph(nodes, "m", [x], [y], tensors), opset_imports=[helper.make_opsetid("", 18)], ir_version=10
    )


@pytest.mark.parametrize(
    ("op_type", "name", "array", "trains"),
    [
        ("Pow", "p", [2, 2, 2, 2], False),
        ("Add", "small", 1e-5, False),
        ("Add", "val_3", [1e-5], False),
        ("Add", "m", np.triu(np.full((4, 4), np.finfo(np.float32).min), 1), False),
        ("Mul", "attn.bias", np.tri(4), False),
        ("Mul", "r", FREQUENCIES, False),
        ("Mul", "c", np.cos(POSITIONS * FREQUENCIES), False),
        ("Add", "pe", np.sin(POSITIONS * FREQUENCIES), False),
        ("Sub", "pixel_mean", normal(4), False),
        ("Div", "onnx::Div_12", normal(4), False),
        ("Add", "val_9", np.zeros(4), False),
        ("Div", "p2o.helper.constant.0", [6], False),
        ("Add", "b", np.zeros(4), True),
        ("Mul", "gate", np.ones(4), True),
        ("Mul", "onnx::Mul_31", normal(1, 4), True),
        ("MatMul", "val_0", np.eye(4), True),
        ("PRelu", "onnx::PRelu_5", [0.25], True),
        ("Add", "out.bias", 0.5, True),
        ("Mul", "w", [0.5], True),
    ],
)
def test_weights_train_and_constants_do_not(op_type, name, array, trains):
    model = around(op_type, name, array)
    for options in ({}, {"trainable": "*"}):
        assert set(trainer(model, loss="mse", **options).weights()) == {"real", *[name] * trains}


def test_its_exact_name_makes_a_constant_train():
    assert set(trainer(around("Mul", "temperature", 2), loss="mse", trainable="temperature").weights()) == {
        "temperature"
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"trainable": "/last/*"}, {"onnx::MatMul_7"}),
        ({"trainable": ["last.*", "*.weight"]}, {"onnx::MatMul_7", "first.weight"}),
        ({"frozen": ["norm*", "*last*"]}, {"first.weight"}),
        ({"trainable": "*MatMul", "frozen": "first.*"}, {"onnx::MatMul_7"}),
    ],
)
def test_patterns_match_weights_and_the_nodes_that_use_them(options, expected):
    one, before = trainer(network(), loss="cross_entropy", **options), initializers(network())
    one.step(classification())
    after = initializers(one.export())
    assert {name for name in before if not np.array_equal(before[name], after[name])} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": "last"}, r"matches no weight. Did you mean '\*last\*'"),
        ({"frozen": "frist.weight"}, "Did you mean 'first.weight'"),
        ({"frozen": "*"}, "Nothing is left to train"),
        ({"trainable": 3}, "must be a glob pattern"),
    ],
)
def test_a_choice_that_cannot_be_meant_is_an_error(options, message):
    with pytest.raises(ort_ops.Error, match=message):
        trainer(network(), loss="cross_entropy", **options)


def test_a_weight_that_no_gradient_reaches_is_named():
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["n"])
    model = g.model(
        y=g.Cast(x * g.weight("cut", [1.0]), to=7).astype(x) + g.weight("b", [0.0]), other=x * g.weight("idle", [1.0])
    )
    with pytest.warns(UserWarning, match="No gradient reaches 'cut', which"):
        assert set(trainer(model, loss="mse").weights()) == {"b"}


def test_weights_written_as_constant_nodes_or_inside_a_branch_train():
    as_nodes = parse(
        "m (float[n, 1] x) => (float[n, 1] y) { w = Constant<value = float[1, 1] {2}>() y = MatMul(x, w) }"
    )
    in_branch = parse("""m (float[n, 1] x) => (float[n, 1] y) {
        top = ReduceMax<keepdims = 0>(x) zero = Constant<value_float = 0.0>() c = Greater(top, zero)
        y = If(c) <then_branch = a () => (float[n, 1] p) <float[1, 1] w = {2}> { p = MatMul(x, w) },
                   else_branch = b () => (float[n, 1] q) { q = Neg(x) }> }""")
    for model in (as_nodes, in_branch):
        one = trainer(model, loss=None, optimizer="sgd", lr=0.5)
        one.step({"x": [[3.0]]})
        assert predict(one.export(), x=np.ones((1, 1), np.float32)) == 0.5


def exported(module, example, dynamo):
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            pytest.importorskip("onnxscript")
            return torch.onnx.export(module.eval(), (example,), input_names=["x"], verbose=False).model_proto
        torch.onnx.export(module.eval(), (example,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    return onnx.load_from_string(file.getvalue())


def language_model():
    """Tied embeddings, two fresh LayerNorms, a buffer, a scalar parameter and spelled-out constants."""
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.mix = torch.nn.Embedding(11, 6), torch.nn.Linear(6, 6)
            self.first, self.second = torch.nn.LayerNorm(6), torch.nn.LayerNorm(6)
            self.out = torch.nn.Linear(6, 11, bias=False)
            self.out.weight = self.embed.weight
            self.logit_scale = torch.nn.Parameter(torch.tensor(0.7))
            self.offset = torch.nn.Parameter(torch.randn(6))
            self.register_buffer("inv_freq", 100 ** -(torch.arange(6) / 6))

        def forward(self, ids):
            x = self.first(self.embed(ids) + self.offset[None][None]) * (ids[..., None] * self.inv_freq).cos()
            x = x * (x.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()
            return self.out(self.second(self.mix(x).masked_fill(ids[..., None] == 0, -3.0))) * self.logit_scale

    torch.manual_seed(0)
    return torch, Model(), torch.randint(11, (3, 5))


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_an_export_trains_as_its_pytorch_module_does_once_split_and_tied(dynamo):
    torch, module, ids = language_model()
    model, batch = exported(module, ids, dynamo), {"x": ids.numpy(), "target": ids.roll(1).numpy()}
    with pytest.warns(UserWarning) as caught:
        trainer(model, loss="cross_entropy")
    assert "merged weights that were merely equal: 'first.weight', 'first.bias'" in str(caught[0].message)
    assert "so the exporter seems to have untied them" in str(caught[1].message)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trainer(model, loss="cross_entropy", split=False, tie=False)
        ours = trainer(model, loss="cross_entropy", optimizer="sgd", lr=0.1, split=True, tie=True)

    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(module(ids).flatten(0, 1), ids.roll(1).flatten())).backward()
        optimizer.step()
        assert float(ours.step(batch)) == pytest.approx(loss.item(), rel=1e-5)

    assert len(ours.weights()) == len(list(module.parameters()))
    np.testing.assert_allclose(ours.weights()["second.weight"], module.second.weight.detach(), rtol=1e-5)
    onnx.checker.check_model(ours.export(), full_check=True)
    np.testing.assert_allclose(predict(ours.export(), x=batch["x"]), module(ids).detach(), atol=1e-4)


def test_sharing_that_is_meant_is_kept_and_can_be_set_by_name():
    model = parse("""m (float[n, 1] x) => (float[n, 1] y) <float[1, 1] w = {2}, float[1, 1] v = {2}>
        { t = Transpose<perm = [1, 0]>(w) a = MatMul(x, t) b = MatMul(a, t) y = MatMul(b, v) }""")
    for options, expected in [({}, [8, 4]), ({"split": "w"}, [4, 4, 4]), ({"tie": [("w", "v")]}, [12])]:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            _, gradients = loss_and_gradients(model, {"x": [[1.0]]}, loss=None, **options)
        assert [each.item() for each in gradients.values()] == expected


def through(op_type, table):
    """`op(x * real, table)`, where the table is named and noted as a parameter."""
    shape = {
        "Conv": [1, table.shape[1 % table.ndim], *[2 * size for size in table.shape[2:]]],
        "MatMul": [2, len(table)],
    }.get(op_type, table.shape)
    g = ort_ops.Builder()
    model = g.model(
        y=g.op(
            op_type,
            g.input("x", "float32", shape) * g.weight("real", [1.0]),
            g.weight("layer.weight", table.astype(np.float32)),
        )
    )
    for tensor in model.graph.initializer:
        del tensor.metadata_props[:]
    return model


ANGLES = 2 * np.pi * np.outer(np.arange(33), np.arange(64)) / 64
HANN = np.hanning(65)[:-1]
EDGES = np.geomspace(1, 64, 14)
MEL = np.array([np.interp(np.arange(65), EDGES[i : i + 3], [0, 1, 0]) for i in range(12)])


@pytest.mark.parametrize(
    ("op_type", "table", "trains"),
    [
        ("Conv", np.arange(16).reshape(1, 16, 1, 1), False),
        ("MatMul", np.linspace(0, 1, 17), False),
        ("Conv", (np.concatenate([np.cos(ANGLES), -np.sin(ANGLES)]) * HANN)[:, None], False),
        ("Conv", np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1).reshape(66, 1, 64, 1), False),
        ("Conv", (np.sin(ANGLES) * HANN).astype(ml_dtypes.bfloat16)[:, None], False),
        ("MatMul", np.cos(np.pi * np.outer(np.arange(40) + 0.5, np.arange(13)) / 40) * [0.5**0.5, *[1] * 12], False),
        ("MatMul", MEL.T, False),
        ("Conv", np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (8, 1, 1, 1)), False),
        ("Mul", HANN, False),
        ("Conv", normal(1, 16, 1, 1), True),
        ("Conv", normal(66, 1, 64), True),
        ("MatMul", np.eye(32), True),
        ("MatMul", np.zeros((32, 32)), True),
        ("MatMul", np.ones((32, 1)), True),
        ("MatMul", np.arange(1024).reshape(32, 32), True),
        ("MatMul", np.sin(np.arange(1024)).reshape(32, 32), True),
        ("MatMul", np.maximum(normal(32, 32), 0), True),
        ("Mul", np.ones(64), True),
    ],
)
def test_fixed_tables_inside_layers_do_not_train(op_type, table, trains):
    assert set(trainer(through(op_type, table), loss="mse").weights()) == {"real", *["layer.weight"] * trains}
    assert "layer.weight" in trainer(through(op_type, table), loss="mse", trainable="layer.weight").weights()


def test_a_gradient_that_is_not_finite_beside_a_finite_loss_points_to_freezing():
    g = ort_ops.Builder()
    parts = g.input("x", "float32", ["n", 4]) @ g.weight("basis", normal(4, 2))
    with pytest.raises(ort_ops.Error, match=r"'basis' is not finite.*Sqrt.*`frozen`"):
        trainer(g.model(y=g.Sqrt((parts * parts).sum(1))), loss=None).step({"x": np.zeros((1, 4))})
