"""Fused graphs against ONNX Runtime's own kernels, node by node, at sizes on both sides of each choice of loop."""

import numpy as np
import pytest

import ort_ops
from ort_ops.regions import formulas
from tests.regions.harness import Fused
from tests.support import RANDOM, TOLERANCE, assert_close, open_session, run


def normalised(g, x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred / g.Sqrt((centred * centred).mean(axes, keepdims=True) + 1e-5)


def rotary(g, x):
    return x * 0.5 + g.Concat(-x[..., 16:], x[..., :16], axis=-1).transpose(0, 2, 1, 3).transpose(0, 2, 1, 3)


def rolled_windows(g, x):
    windows = g.Concat(x[:, 3:], x[:, :3], axis=1).reshape(-1, 2, 7, 2, 7, 8).transpose(0, 1, 3, 2, 4, 5)
    merged = g.Tanh(windows).transpose(0, 1, 3, 2, 4, 5).reshape(-1, 14, 14, 8)
    return [windows, g.Concat(merged[:, :, 11:], merged[:, :, :11], axis=2)]


def groups(g, x):
    planes = x.transpose(0, 2, 1)
    return normalised(g, planes.reshape(g.Shape(x, end=1), 4, -1), [2]).reshape(g.Shape(planes)).transpose(0, 2, 1)


ROWS = [(3, 2), (33, 7), (5, 64), (2, 2048), (3, 2056), (2, 20001), (1, 9), (2, 1)]
# The input's declared shape, its run-time sizes, and the outputs.
CASES = {
    "rows": (["n", "m"], ROWS, lambda g, x: [g.Softmax(x), g.LogSoftmax(x), x.max(1), g.ReduceMin(x, [1]), normalised(g, x, [1])]),
    "columns": (["n", "m"], [(2, 3), (65, 8), (700, 24), (40000, 2), (129, 1030)], lambda g, x: [x.sum(0), (x * x).mean(0), x.max(0), x * 2]),
    "everything": (["n", "m"], [(2, 3), (300, 333)], lambda g, x: [x.sum(), x.max(), g.ReduceL2(x), (x > 0).astype("int64").sum()]),
    **{
        f"rows-of-{width}": (["n", width], [(2,), (67,)], lambda g, x: [normalised(g, x, [1]), normalised(g, x, [0])])
        for width in (3, 96, 1000, 16388)
    },
    "short-columns": ([5, 100, "m"], [(3,), (520,)], lambda g, x: [g.Softmax(x, axis=0), g.Softmax(x, axis=1)]),
    "planes": (["n", 3, "m"], [(2, 5), (9, 2052)], lambda g, x: normalised(g, x, [0, 2])),
    "groups": (["n", "m", 16], [(2, 3), (3, 700)], groups),
    "rotary": (["n", "m", 3, 32], [(2, 2), (3, 41)], rotary),
    "windows": (["n", 14, 14, 8], [(2,), (5,)], rolled_windows),
    "turned": (["n", "m"], [(2, 3), (70, 45), (256, 264)], lambda g, x: [x.transpose() + 1, x.transpose().reshape(g.Shape(x)) * x]),
    "strided": (["n", "m"], [(5, 7), (12, 24)], lambda g, x: [x[::-1, 1::2] * 2, x[1:, :-1] - x[:-1, 1:], x[-1] + x[0]]),
    "padded": (["n", "m"], [(3, 4), (9, 16)], lambda g, x: [g.Pad(x, [1, 8, 2, 8], 0.5), g.Pad(x, [-1, 1, 0, -2]), g.Tile(x, [2, 3]), g.Trilu(x, 1), g.Trilu(x, upper=0)]),
    "joined": (["n", 12], [(2,), (99,)], lambda g, x: g.Concat(*g.node("Split", [g.Exp(x), [1, 4, 7]], {"axis": 1}, 3).outputs[::-1], x, axis=1)),
    "looked-up": (["n", 8], [(4,), (70,)], lambda g, x: [x[[3, -1, 0, 3]] * 2, x[:, [7, 7, -8]] + 1, x[g.Mod(g.Range(0, g.Shape(x)[0], 1) * 3, 4)]]),
    "positions": (["n", "m"], [(2, 3), (17, 8)], lambda g, x: x + (g.Range(3, g.Shape(x)[1] * 2 + 3, 2) / 3 - g.Shape(x)[0]).astype(x)),
}  # fmt: skip


def model_of(build, dtype, declared):
    g = ort_ops.Builder(22)
    outputs = build(g, g.input("x", dtype, declared).astype("float64" if dtype == "float64" else "float32"))
    outputs = outputs if isinstance(outputs, list) else [outputs]
    return g.model(**{f"y{n}": y.astype(dtype) if y.dtype.is_floating_point() else y for n, y in enumerate(outputs)})


@pytest.mark.parametrize("name", CASES)
def test_views_and_reductions(name, device):
    declared, sizes, build = CASES[name]
    for dtype in ("float32", "bfloat16", *["float64", "float16"] * (device != "emulated")):
        fused, plain = (
            Fused(model_of(build, dtype, declared), device),
            open_session(model_of(build, "float64", declared)),
        )
        for given in map(iter, sizes):
            x = RANDOM.standard_normal([size if isinstance(size, int) else next(given) for size in declared]).astype(
                dtype
            )
            found, expected = fused({"x": x}), run(plain, {"x": x.astype(np.float64)})
            assert not fused.unfused
            for output, value in expected.items():
                assert_close(found[output], value, 3 * TOLERANCE[dtype], f"{output} of {dtype}{x.shape}")
        assert len(fused.variants.made) == 1 + sum(1 in each for each in sizes)


AWKWARD = [0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-30, 1e-40, 30, -30, 88.5, 100, -100, 1e30, np.inf, -np.inf, np.nan]
BINARY = "Add Sub Mul Div Pow Max Min Sum Mean PRelu Equal Less LessOrEqual Greater GreaterOrEqual".split()
UNARY = sorted(
    {name for domain, name in formulas.FORMULAS if not domain} - {*BINARY, *"And Or Xor Not Cast Where Mod".split()}
)


def test_each_function_against_float64(device):
    torch = pytest.importorskip("torch")
    f, g = torch.nn.functional, ort_ops.Builder(24)
    special = {
        "Clip": lambda x: x, "Gelu": lambda x: x * torch.special.erfc(-x / 2**0.5) / 2, "HardSigmoid": lambda x: (x * 0.2 + 0.5).clamp(0, 1),
        "HardSwish": f.hardswish, "IsInf": torch.isinf, "IsNaN": torch.isnan, "LeakyRelu": f.leaky_relu, "Swish": f.silu,
        "Softplus": lambda x: f.softplus(x, threshold=500), "Sign": lambda x: torch.where(x.isnan(), x, x.sign()),
        "ThresholdedRelu": lambda x: torch.where(x > 1, x, 0),
    }  # fmt: skip
    x, array = (
        g.input("x", "float32", ["n"]),
        np.float32([*AWKWARD, *np.linspace(-9, 9, 999), *np.geomspace(1e-6, 1, 200)]),
    )
    fused = Fused(g.model(**{name: g.op(name, x) for name in UNARY}), device)
    for name, found in fused({"x": array}).items():
        function = special.get(name) or getattr(torch, name.lower(), None) or getattr(f, name.lower())
        with np.errstate(over="ignore"):
            expected = function(torch.tensor(array, dtype=torch.float64)).numpy().astype(found.dtype)
        floor = 2e-7 if name in ("Celu", "Elu", "Selu", "HardSigmoid", "HardSwish") else 1e-35
        np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=1e-5, atol=floor, err_msg=name)
    assert not fused.unfused


def test_pairs_and_integers(device):
    g = ort_ops.Builder()
    a, b, n = g.input("a", "float32", ["n", 1]), g.input("b", "float32", ["n"]), g.input("n", "int64", ["m"])
    outputs = {name: g.op(name, a, b) for name in BINARY if name != "PRelu"}
    outputs |= {"div": n / 7, "mod": g.Mod(n, 7), "byte": n.astype("uint8"), "int": g.Max(abs(n), 3).astype("int32")}
    outputs |= {"logic": g.Xor((a < b) | ~(a > 0), b.astype("bool") & (a < 1)), "chosen": g.Where(n > 0, n * n, -n)}
    values = np.float32([value for value in AWKWARD if value != 1e-40])
    feeds, model = {"a": values[:, None], "b": values, "n": np.array([*range(-20, 300), 2**31 - 1])}, g.model(**outputs)
    fused = Fused(model, device)
    for (name, found), expected in zip(fused(feeds).items(), run(model, feeds).values(), strict=True):
        np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=1e-6, atol=1e-37, err_msg=name)
    assert not fused.unfused


def test_a_long_sum_is_accurate_and_the_same_on_any_threads(device):
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["n", 2])
    model, feeds = (
        g.model(each=x.sum(0), whole=x.sum()),
        {"x": np.full((10**6 // (8 if device == "emulated" else 1), 2), 0.1, np.float32)},
    )
    first, second = (Fused(model, device, threads=threads)(feeds) for threads in (1, 3))
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)
    assert_close(first["each"], feeds["x"].sum(0, np.float64), 1e-5)
    assert_close(first["whole"], feeds["x"].sum(dtype=np.float64), 1e-5)


def test_a_region_that_reads_a_size_of_the_data_stays_on_its_device(device):
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["n"])
    fused = Fused(g.model(y=g.Exp(x) / g.Size(g.NonZero(x)).astype(x)), device)
    given = np.array([0, 1, 2, 0, 3], np.float32)
    np.testing.assert_allclose(fused({"x": given})["y"], np.exp(given) / 3, rtol=1e-6)
    assert fused.regions
