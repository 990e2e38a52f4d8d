"""If, Loop, Scan, sequences and local functions."""

import numpy as np
import onnx
import pytest

import ort_ops
from tests.autodiff.differences import check
from tests.support import assert_close, parse, run

pytestmark = pytest.mark.filterwarnings("ignore:.*does not depend on")
RANDOM = np.random.default_rng(0)


def x(*shape):
    return RANDOM.normal(size=shape)


BRANCHES = """g(bool c, double w) => (double y) {
    y = If(c) <then_branch = t() => (double r) { r = Add(w, w) }, else_branch = e() => (double r) { r = Mul(w, w) }> }"""

RECURRENCE = """g(int64 n, double[b, 2] h, double[2, 2] w, double[t, b, 2] xs) => (double[b, 2] y, double[?, b, 2] all) {
    y, all = Loop(n, "", h) <body = body(int64 i, bool go, double[b, 2] s) => (bool on, double[b, 2] next, double[b, 2] out) {
        on = Identity(go) x = Gather(xs, i) m = MatMul(s, w) a = Add(m, x) next = Tanh(a) out = Mul(next, s) }> }"""

WHILE = """g(double[2] w) => (double[2] y) <bool start = {1}, double limit = {9}, double[2] one = {1, 1}, int64 zero = {0}> {
    y, count = Loop("", start, one, zero) <body = body(int64 i, bool go, double[2] s, int64 k) => (bool on, double[2] next, int64 more) {
        next = Mul(s, w) total = ReduceSum<keepdims = 0>(next) on = Less(total, limit) more = Add(k, i) }> }"""

SWAP = """g(double[2] w, int64 n) => (double[2] y) <double[2] one = {1, 2}> {
    y, z, v = Loop(n, "", one, one, w) <body = body(int64 i, bool go, a, b, c) => (bool on, double[2] p, double[2] q, double[2] r) {
        on = Identity(go) p = Mul(a, b) q = Sin(c) r = Identity(c) }> }"""

GROWING = """g(double[1] w, int64 n) => (double[?] y) {
    y = Loop(n, "", w) <body = body(int64 i, bool go, double[?] s) => (bool on, double[?] next) {
        on = Identity(go) t = Sin(s) m = Mul(t, w) next = Concat<axis = 0>(m, w) }> }"""

NESTED = """g(double[2] w, int64 n) => (double[2] y) <int64 one = {1}> {
    y = Loop(n, "", w) <body = outer(int64 i, bool go, double[2] s) => (bool on, double[2] next) {
        on = Identity(go) odd = Equal(i, one)
        next = If(odd) <then_branch = t() => (double[2] r) <double[2] local = {0.5, 2}> { r = Mul(s, local) },
            else_branch = e() => (double[2] r) {
                r = Loop(i, "", s) <body = inner(int64 j, bool go2, double[2] u) => (bool on2, double[2] v) {
                    on2 = Identity(go2) p = Mul(u, w) v = Sin(p) }> }> }> }"""

APPENDING = """g(double[2] w, int64 n) => (double[?, 2] y) {
    empty = SequenceEmpty<dtype = 11>()
    last, parts = Loop(n, "", w, empty) <body = body(int64 i, bool go, double[2] s, seq(double) done) => (bool on, double[2] next, seq(double) more) {
        on = Identity(go) next = Mul(s, w) more = SequenceInsert(done, next) }>
    y = ConcatFromSequence<axis = 0, new_axis = 1>(parts) }"""

SEQUENCES = """g(double[5, 2] w, double[1, 2] v) => (double[?, 2] y, double[?, 2] z) <int64[3] sizes = {2, 0, 3}, int64 last = {-1}, int64 one = {1}> {
    parts = SplitToSequence(w, sizes) more = SequenceInsert(parts, v, one) fewer = SequenceErase(more, last)
    y = ConcatFromSequence<axis = 0>(fewer) a = SequenceAt(more, last) pair = SequenceConstruct(v, a)
    b = SequenceAt(pair, one) z = Mul(b, v) }"""

SCAN = """g(double[2] h, double[2, t] xs, double[t, 2] zs, double[2] w) => (double[2] y, double[2, t] all, double[t, 2] back) {
    y, all, back = Scan(h, xs, zs) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
        scan_output_axes = [1, 0], scan_output_directions = [0, 1],
        body = body(double[2] s, double[2] a, double[2] b) => (double[2] next, double[2] p, double[2] q) {
            m = Mul(s, a) k = Mul(b, w) n = Add(m, k) next = Sin(n) p = Mul(next, b) q = Identity(s) }> }"""

STATELESS = """g(double[t, 2] xs, double[2] w) => (double[t, 2] y) {
    y = Scan(xs) <num_scan_inputs = 1, body = body(double[2] a) => (double[2] p) { m = Mul(a, w) p = Sin(m) }> }"""

MODELS = {
    "then": (BRANCHES, {"c": np.array(True), "w": x()}),
    "else": (BRANCHES, {"c": np.array(False), "w": x()}),
    "recurrence": (RECURRENCE, {"n": np.array(3), "h": x(3, 2), "w": x(2, 2), "xs": x(4, 3, 2)}),
    "while": (WHILE, {"w": np.array([1.7, 1.2])}),
    "state-that-becomes-active": (SWAP, {"w": x(2), "n": np.array(4)}),
    "no-iterations": (SWAP, {"w": x(2), "n": np.array(0)}),
    "growing": (GROWING, {"w": x(1), "n": np.array(3)}),
    "nested": (NESTED, {"w": x(2), "n": np.array(4)}),
    "appending": (APPENDING, {"w": x(2), "n": np.array(3)}),
    "sequences": (SEQUENCES, {"w": x(5, 2), "v": x(1, 2)}),
    "scan": (SCAN, {"h": x(2), "xs": x(2, 3), "zs": x(3, 2), "w": x(2)}),
    "stateless-scan": (STATELESS, {"xs": x(3, 2), "w": x(2)}),
}


def floats_of(feeds):
    return [name for name, value in feeds.items() if value.dtype.kind == "f"]


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("name", MODELS)
def test_first_derivative(name, opset):
    text, feeds = MODELS[name]
    assert check(parse(text, opset), feeds) > 0


@pytest.mark.parametrize("name", MODELS)
def test_second_derivative(name):
    text, feeds = MODELS[name]
    model = ort_ops.grad(parse(text), wrt=floats_of(feeds))
    onnx.checker.check_model(model, full_check=True)
    assert check(model, feeds, outputs=[f"{each}_grad" for each in floats_of(feeds)]) > 0


@pytest.mark.parametrize("name", MODELS)
def test_back_ends_agree(name, backend):
    text, feeds = MODELS[name]
    model = ort_ops.grad(parse(text), wrt=floats_of(feeds))
    expected = run(model, feeds)
    for output, actual in run(model, feeds, backend).items():
        assert_close(actual, expected[output], 1e-10, output)


@pytest.mark.parametrize(("condition", "expected"), [(True, 2), (False, 6)])
def test_branches_that_read_an_outer_value(condition, expected):
    feeds = {"c": np.array(condition), "w": np.array(3.0)}
    assert run(ort_ops.grad(parse(BRANCHES), wrt="w"), feeds)["w_grad"] == expected


def test_a_function_called_twice_is_like_the_inlined_model():
    model = parse(
        """g(float[n, 2] x, float[2] w) => (float[n, 2] y) { h = my.Layer<slope = 0.5>(x, w) y = my.Layer(h, w) }
        <domain: "my", opset_import: ["": 13, "my": 1]> Layer<slope: float = 0.1>(a, b) => (r) {
            m = my.Scale(a, b) s = LeakyRelu<alpha: float = @slope>(m) t = ReduceMean<axes = [1]>(s) r = Add(s, t) }
        <domain: "my", opset_import: ["": 13]> Scale(a, b) => (r) { r = Mul(a, b) }""",
        opset=13,
        my=1,
    )
    feeds = {"x": x(3, 2).astype("f"), "w": x(2).astype("f")}
    assert check(model, feeds) == 1
    inlined = parse(
        """g(float[n, 2] x, float[2] w) => (float[n, 2] y) {
        a = Mul(x, w) b = LeakyRelu<alpha = 0.5>(a) c = ReduceMean<axes = [1]>(b) h = Add(b, c)
        d = Mul(h, w) e = LeakyRelu<alpha = 0.1>(d) f = ReduceMean<axes = [1]>(e) y = Add(e, f) }""",
        opset=13,
    )
    actual, expected = (run(ort_ops.grad(each, wrt="w"), feeds)["w_grad"] for each in (model, inlined))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_random_numbers_in_a_body_are_refused():
    text = BRANCHES.replace("r = Mul(w, w)", "[noise] z = RandomNormalLike(w) r = Mul(w, z)")
    with pytest.raises(ort_ops.Error, match="RandomNormalLike 'noise' in its body would draw other numbers"):
        ort_ops.grad(parse(text), wrt="w")
