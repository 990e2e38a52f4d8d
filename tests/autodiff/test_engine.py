"""What `ort_ops.grad` promises, whatever the operators."""

import re
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_ops
from ort_ops.ir.table import RULES
from tests.autodiff.differences import check, plain_session
from tests.support import open_session, parse, run


def f(values):
    return np.array(values, np.float32)


def gradient(text, wrt, backend="standard", opset=18, **feeds):
    return run(ort_ops.grad(parse(text, opset), wrt=wrt), feeds, backend)[f"{wrt}_grad"]


@pytest.fixture
def scratch_rules():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


@pytest.mark.parametrize(
    ("node", "w", "expected"),
    [
        ("y = Atan(w)", [-1, 0, 2], [0.5, 1, 0.2]),
        ("r = Round(w) y = Add(r, w)", [0.3, 1.7], [1, 1]),
        ("y = LeakyRelu(w)", [-1, 2], [0.01, 1]),
        ("y = Relu(w)", [-1, 0, 1], [0, 0, 1]),
        ("y = Abs(w)", [-1, 0, 1], [-1, 0, 1]),
        ("y = Mul(w, w)", [3, -1], [6, -2]),
        ("y = ReduceMax(w)", [2, 1, 2], [0.5, 0, 0.5]),
        ("y = ReduceProd(w)", [2, 0, 3], [0, 6, 0]),
        ("y = ReduceProd(w)", [0, 0, 3], [0, 0, 0]),
        ("y = ReduceL2(w)", [0, 0], [0, 0]),
        ("c = Constant<value_float = 1.0>() y = Max(w, c)", [0, 1, 2], [0, 0.5, 1]),
        ("c = Constant<value_float = 1.0>() y = Clip(w, c)", [0, 1, 2], [0, 1, 1]),
        ("c = Constant<value_float = 0.0>() y = Pow(w, c)", [0, 2], [0, 0]),
        ("c = Constant<value_float = 0.0>() y = Pow(c, w)", [0, 2], [0, 0]),
        ("c = Constant<value_float = 2.0>() y = Pow(w, c)", [-3, 0], [-6, 0]),
        ("i = Constant<value_ints = [1, 1, -1]>() y = Gather(w, i)", [5, 6, 7], [0, 2, 1]),
    ],
)
def test_known_values(node, w, expected, backend):
    found = gradient(f"g(float[n] w) => (float[m] y) {{ {node} }}", "w", backend, w=f(w))
    np.testing.assert_allclose(found, f(expected), rtol=1e-6, strict=True)


@pytest.mark.parametrize("op", ["MaxPool<kernel_shape = [2], strides = [2]>", "GlobalMaxPool"])
def test_a_tie_in_pooling_goes_to_the_first(op, backend):
    found = gradient(f"g(float[1, 1, 2] w) => (float[1, 1, 1] y) {{ y = {op}(w) }}", "w", backend, w=f([[[4, 4]]]))
    assert found.tolist() == [[[1, 0]]]


@pytest.mark.parametrize("batch", [1, 3])
def test_position_table_sums_over_a_run_time_batch(batch, backend):
    text = "g(float[n, 2, 4] x, float[1, 2, 4] table) => (float[n, 2, 4] y) { y = Add(x, table) }"
    found = gradient(text, "table", backend, x=np.ones((batch, 2, 4), "f"), table=np.ones((1, 2, 4), "f"))
    np.testing.assert_array_equal(found, np.full((1, 2, 4), batch, "f"), strict=True)


def test_a_dimension_may_turn_out_to_be_one():
    text = "g(float[?, 2] x, float[?, 2] w) => (float[?, 2] y) { y = Add(x, w) }"
    assert gradient(text, "w", x=np.ones((3, 2), "f"), w=np.ones((1, 2), "f")).tolist() == [[3, 3]]


def test_shapes_left_over_from_a_fixed_batch_are_not_believed():
    text = "g(float[n, 2] x, float[1, 2] w) => (float[1, 2] y) <float[1, 2] t> { t = Add(x, w) y = Relu(t) }"
    assert gradient(text, "w", x=np.ones((3, 2), "f"), w=np.ones((1, 2), "f")).tolist() == [[3, 3]]


def test_layer_normalization_with_only_its_first_output():
    text = "g(float[n, 3] x, float[3] w) => (float[n, 3] y) { y = LayerNormalization<epsilon = 0.0>(x, w) }"
    found = gradient(text, "w", x=f([[1, 2, 3]]), w=f([1, 1, 1]))
    np.testing.assert_allclose(found, [-(1.5**0.5), 0, 1.5**0.5], atol=1e-6)


def test_a_pooling_size_that_onnx_infers_wrongly_is_not_believed():
    text = """g(float[1, 1, 5] w) => (float y) {
        p = MaxPool<kernel_shape = [1], strides = [3], ceil_mode = 1>(w) y = ReduceMean<keepdims = 0>(p) }"""
    assert gradient(text, "w", w=np.ones((1, 1, 5), "f")).tolist() == [[[0.5, 0, 0, 0.5, 0]]]


def test_transposed_convolution_of_ones(backend):
    text = """g(float[1, 1, 2, 2] x, float[1, 1, 2, 2] w, float[1] b) => (float[1, 1, 4, 4] y) {
        y = ConvTranspose<strides = [2, 2]>(x, w, b) }"""
    ones = np.ones((1, 1, 2, 2), "f")
    found = run(ort_ops.grad(parse(text), wrt=["x", "w", "b"]), {"x": ones, "w": ones, "b": f([1])}, backend)
    assert [found[f"{name}_grad"].ravel().tolist() for name in "wxb"] == [[4] * 4, [4] * 4, [16]]


def test_many_repeated_indices_give_the_same_bits(backend):
    text = "g(float[4, 8] w, int64[n] i) => (float[n, 8] y) { y = Gather(w, i) }"
    random, options = np.random.default_rng(0), ort.SessionOptions()
    options.intra_op_num_threads = 8
    feeds = {
        "w": np.ones((4, 8), "f"),
        "i": random.integers(0, 4, 20_000),
        "y_grad": f(random.normal(size=(20_000, 8))),
    }
    session = ort_ops.session(ort_ops.grad(parse(text), wrt="w", output_grad=True), backend, sess_options=options)
    runs = [session.run(["w_grad"], feeds)[0] for _ in range(20)]
    assert len({each.tobytes() for each in runs}) == 1
    expected = [feeds["y_grad"][feeds["i"] == row].sum(0, dtype=np.float64) for row in range(4)]
    np.testing.assert_allclose(runs[0], expected, atol=1e-3)


def test_fully_masked_rows_of_an_exported_attention_pass_no_gradient():
    text = """g(float[n, m] w, float[n, m] mask, float[m] v) => (float[n] y) <float zero = {0}> {
        s = Add(w, mask) p = Softmax(s) bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, v) }"""
    found = gradient(text, "w", w=np.zeros((2, 2), "f"), mask=f([[0, 0], [-np.inf, -np.inf]]), v=f([1, 3]))
    assert found.tolist() == [[-0.5, 0.5], [0, 0]]


def test_empty_batch_gives_zero_weight_gradients(backend):
    text = """g(float[n, 3] x, float[3, 2] w, float[2] b) => (float[n, 2] y) {
        h = MatMul(x, w) s = Add(h, b) t = LayerNormalization(s, b) y = Softmax(t) }"""
    feeds = {"x": np.ones((0, 3), "f"), "w": np.ones((3, 2), "f"), "b": f([1, 2])}
    found = run(ort_ops.grad(parse(text), wrt=["w", "b"]), feeds, backend)
    assert found["w_grad"].tolist() == [[0, 0]] * 3
    assert found["b_grad"].tolist() == [0, 0]


TWO_LAYERS = """g(float[n, 2] x) => (float[n, 2] y)
    <float[2, 2] first = {1, 2, 3, 4}, float[2, 2] second = {1, 0, 2, 1}> {
    h = MatMul(x, first) a = Tanh(h) y = MatMul(a, second) }"""


def test_default_keeps_the_interface_and_adds_each_weight():
    model = parse(TWO_LAYERS)
    before = model.SerializeToString()
    result = ort_ops.grad(model)
    onnx.checker.check_model(result, full_check=True)
    assert model.SerializeToString() == before
    assert list(result.graph.input) == list(model.graph.input)
    assert result.graph.output[0] == model.graph.output[0]
    assert [output.name for output in result.graph.output] == ["y", "first_grad", "second_grad"]


def test_default_finds_a_lone_scalar_weight():
    model = parse("g(float x) => (float y) <float w = {3}> { y = Mul(x, w) }")
    assert run(ort_ops.grad(model), {"x": f(5)})["w_grad"] == 5


def test_unwanted_gradients_are_not_computed():
    kinds = [node.op_type for node in ort_ops.grad(parse(TWO_LAYERS), wrt="second").graph.node]
    assert (kinds.count("MatMul"), kinds.count("Mul")) == (3, 0)
    g = ort_ops.Builder()
    model = g.model(loss=ort_ops.ops.smooth_l1_loss(*(g.input(name, "float32", [2, 2]) for name in "xy")))
    outputs = {node.op_type: list(node.output) for node in ort_ops.grad(model, wrt="y").graph.node}
    assert (outputs["SmoothL1Loss"], outputs["SmoothL1LossGrad"]) == (["loss"], ["", "y_grad"])


def test_of_and_wrt_may_be_intermediate_values():
    found = run(ort_ops.grad(parse(TWO_LAYERS), of="a", wrt=["h", "a"]), {"x": f([[0, 0]])})
    assert found["h_grad"].tolist() == found["a_grad"].tolist() == [[1, 1]]


def test_gradient_of_a_gradient_of_a_gradient():
    model = parse("g(float w) => (float y) { s = Mul(w, w) y = Mul(s, s) }")
    for of, suffix in [("y", "'"), ("w'", "''"), ("w''", "'''")]:
        model = ort_ops.grad(model, of, "w", suffix=suffix)
    assert {name: float(value) for name, value in run(model, {"w": f(2)}).items()} == {
        "y": 16,
        "w'": 32,
        "w''": 48,
        "w'''": 48,
    }


def test_a_seed_of_another_shape_is_not_broadcast():
    model = ort_ops.grad(parse("g(float[?] w) => (float[?] y) { y = Exp(w) }"), wrt="w", output_grad=True)
    with pytest.raises(Exception, match="y_grad needs the shape of y"):
        run(model, {"w": f([1, 2]), "y_grad": f([1])})


def test_independent_value_gets_zeros_and_a_warning():
    model = parse("g(float[n] x, float[m] w) => (float[n] y) { y = Relu(x) }")
    with pytest.warns(UserWarning, match="'y' does not depend on 'w'"):
        result = ort_ops.grad(model, wrt=["x", "w"])
    assert run(result, {"x": f([1]), "w": f([4, 5])})["w_grad"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"wrt": ["frist"]}, "`wrt` names 'frist', which the model does not have. Did you mean 'first'?"),
        ({"of": "loss"}, "`of` names 'loss', which the model does not have. Choose from 'y', "),
        ({"wrt": []}, "nothing to differentiate by"),
        ({"wrt": "first", "suffix": ""}, "The name 'first' is already in use. Choose another `suffix`"),
        ({"wrt": "y", "output_grad": True}, "The name 'y_grad' is already in use"),
    ],
)
def test_bad_names(arguments, message):
    with pytest.raises(ort_ops.Error, match=re.escape(message)):
        ort_ops.grad(parse(TWO_LAYERS), **arguments)


def test_integers_have_no_gradient():
    with pytest.raises(ort_ops.Error, match="'i' has type int64, but only floats have gradients"):
        ort_ops.grad(parse("g(int64[n] i) => (float[n] y) { y = Cast<to = 1>(i) }"), wrt="i")


UNKNOWN = """g(float[2] x, float[2] w, float[2] v, bool c) => (float[2] y) {
    [aside] k = my.Aside(x)
    [one] a = my.First(w)
    b = Mul(a, k)
    d = If(c) <then_branch = t() => (float[2] r) { [two] r = my.Second(b) }, else_branch = e() => (float[2] r) { r = Neg(b) }>
    y = Mul(d, v) }"""


def test_one_error_names_every_node_without_a_rule():
    with pytest.raises(ort_ops.Error) as raised:
        ort_ops.grad(parse(UNKNOWN, my=1), wrt=["w", "v"])
    message = str(raised.value)
    assert "First 'one': no gradient rule for my::First" in message
    assert "Second 'two': no gradient rule for my::Second" in message
    assert "Aside" not in message
    assert "Freeze" in message and "@ort_ops.rule" in message
    assert ort_ops.grad(parse(UNKNOWN, my=1), wrt="v").graph.output[1].name == "v_grad"


def test_quantised_activations_are_an_error_not_a_zero():
    text = """g(float[2] w) => (float[2] y) <float scale = {0.1}> {
        q = QuantizeLinear(w, scale) r = DequantizeLinear(q, scale) y = Add(r, w) }"""
    with pytest.raises(ort_ops.Error, match="quantised activation"):
        ort_ops.grad(parse(text), wrt="w")


@pytest.mark.parametrize(
    "node",
    [
        'Conv<auto_pad = "SAME_UPPER", strides = [4]>(w, k)',
        'AveragePool<auto_pad = "SAME_UPPER", strides = [2], dilations = [2], kernel_shape = [3]>(w)',
    ],
)
def test_padding_that_runtimes_dispute_is_refused(node):
    text = f"g(float[1, 1, 8] w) => (float[1, 1, ?] y) <float[1, 1, 1] k = {{1}}> {{ y = {node} }}"
    with pytest.raises(ort_ops.Error, match="give `pads` instead"):
        ort_ops.grad(parse(text, 19), wrt="w")


STEP = """g(float[2] w) => (float[2] y) { s = my.Step<gain = 3.0>(w) y = Mul(s, w) }
    <domain: "my", opset_import: ["": 18]> Step<gain>(x) => (r) { r = Round(x) }"""


def test_a_users_rule_spans_a_local_function(scratch_rules):
    @ort_ops.rule("Step", domain="my")
    def straight_through(node, dy):
        return [dy * node.attribute("gain")]

    found = run(ort_ops.grad(parse(STEP, my=1), wrt="w"), {"w": f([0.25, 2])})
    assert found["w_grad"].tolist() == [0.75, 8]


def test_a_users_rule_for_an_operator_of_unknown_type_and_shape(scratch_rules):
    @ort_ops.rule("Inverse", domain="com.microsoft")
    def inverse(node, dy):
        transposed = node.output.transpose(1, 0)
        return [-1 * (transposed @ dy @ transposed)]

    text = "g(float[2, 2] w) => (float[2, 2] y) { v = com.microsoft.Inverse(w) t = Tanh(v) y = Mul(t, v) }"
    assert check(parse(text, com_microsoft=1), {"w": f([[2, 1], [0.5, 3]])}) == 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda dy: [], "gives no gradient for input 0"),
        (lambda dy: dy, "must return a list"),
        (lambda dy: [dy.sum()], "gives float32[] for input 0, which is float32[2]"),
        (lambda dy: [dy.astype("float64")], "gives float64[2] for input 0"),
    ],
)
def test_a_faulty_rule_is_reported(result, message, scratch_rules):
    ort_ops.rule("Step", domain="my")(lambda node, dy: result(dy))
    with pytest.raises(ort_ops.Error, match=re.escape(message)):
        ort_ops.grad(parse(STEP, my=1), wrt="w")


def test_the_finite_difference_check_catches_a_slightly_wrong_rule(scratch_rules):
    ort_ops.rule("Tanh")(lambda node, dy: [dy * (1.02 - node.output * node.output)])
    with pytest.raises(AssertionError, match="differences give"):
        check(parse("g(float[3] w) => (float[3] y) { y = Tanh(w) }"), {"w": f([0.1, -1, 2])})


def test_a_chain_deeper_than_the_recursion_limit():
    g, depth = ort_ops.Builder(), 3 * sys.getrecursionlimit()
    value = g.input("w", "float32", [1])
    for _ in range(depth):
        value = -value
    model = ort_ops.grad(g.model(y=value), wrt="w")
    assert plain_session(model).run(["w_grad"], {"w": f([1])})[0] == (-1) ** depth


def test_half_precision_means_do_not_overflow(backend):
    text = "g(float16[n] w) => (float16 y) { y = ReduceMean<keepdims = 0>(w) }"
    session = open_session(ort_ops.grad(parse(text), wrt="w", output_grad=True), backend)
    found = session.run(["w_grad"], {"w": np.ones(2**17, np.float16), "y_grad": np.array(1024, np.float16)})[0]
    assert set(found.tolist()) == {2**-7}
