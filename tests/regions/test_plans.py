"""What is fused, what is stored, and how sizes that change are served."""

import logging

import numpy as np
import onnxruntime as ort
import pytest

import ort_ops
from ort_ops.regions.cuda import source
from ort_ops.runtime import variants
from tests.helpers import assert_same_bits, normal, stack, tokens, trainer
from tests.regions.emulation import emulated_gpu
from tests.regions.harness import Fused
from tests.regions.test_kernels import model_of
from tests.support import assert_close, parse, run


def agrees(model, feeds, device="cpu"):
    fused = Fused(model, device)
    for each in feeds:
        for (name, found), expected in zip(fused(each).items(), run(model, each).values(), strict=True):
            assert_close(found, expected, 1e-5, name)
    return fused


def test_a_chain_between_two_layouts_is_one_loop():
    def build(g, x):
        planes = x.transpose(0, 3, 1, 2)
        gated = planes * g.Sigmoid(planes) * normal(8, 1, 1)
        return (gated + gated[:, :, ::-1]).transpose(0, 2, 3, 1)

    (region,) = agrees(model_of(build, "float32", ["n", 5, 6, 8]), [{"x": normal(3, 5, 6, 8)}]).regions
    assert len(region.writes) == 1
    assert all(term.index.step(region.loops[-1]) == 1 for term in region.terms if term.op == "load")


def test_on_a_gpu_a_row_is_normalised_by_one_kernel():
    model = model_of(lambda g, x: g.Tanh(g.Softmax(x * 2 + 1)), "float32", ["n", 96])
    (region,) = agrees(model, [{"x": normal(7, 96)}], "emulated").regions
    assert len(region.writes) == len(region.inputs) == 1


@pytest.mark.parametrize("links", [40, 600])
def test_a_long_chain_of_shifts_costs_only_its_length(links):
    def build(g, x):
        for _ in range(links):
            x = (x[:, 1:] + x[:, :-1]) * 0.5
        return x

    fused = agrees(model_of(build, "float32", ["n", "m"]), [{"x": normal(2, 700)}])
    assert sum(len(region.terms) for region in fused.regions) < 40 * links


def test_sizes_that_an_old_export_works_out_as_floats():
    model = parse("""g (float[n, 2, m] x) => (float[?, ?, ?] y) <int64[1] last = {2}, float[1] by = {1.5}, int64[2] lead = {0, -1}> {
        shape = Shape(x)  length = Gather(shape, last)  real = Cast<to=1>(length)  scaled = Mul(real, by)
        floored = Floor(scaled)  whole = Cast<to=7>(floored)  first = Shape<end=2>(x)  sizes = Concat<axis=0>(first, whole)
        grown = Resize<mode="nearest">(x, , , sizes)  pooled = LpPool<kernel_shape=[3], strides=[2]>(grown)  y = Tanh(pooled)
    }""")
    fused = agrees(model, [{"x": normal(2, 2, length)} for length in (8, 9, 33)])
    assert fused.unfused == {"Resize", "LpPool"} and len(fused.variants.made) == 1


def test_a_branch_on_a_size_gets_a_variant_for_each_side():
    model = parse("""g (float[n] x) => (float[?] y) <int64 limit = {5}> {
        count = Size(x)  long = Greater(count, limit)
        y = If(long) <then_branch = a () => (float[?] p) { p = Exp(x) }, else_branch = b () => (float[?] q) { q = Neg(x) }>
    }""")
    fused = agrees(model, [{"x": normal(count)} for count in (3, 9, 5, 6, 40)])
    assert not fused.unfused and len(fused.variants.made) == 2


def test_what_follows_a_size_from_the_data_runs_unfused():
    model = model_of(lambda g, x: g.Tanh(g.Compress(g.Exp(x), x > 0)), "float32", ["n"])
    assert agrees(model, [{"x": normal(9, seed=seed)} for seed in range(3)]).unfused == {"Compress", "Tanh"}


def test_lookups_by_several_indices_and_their_constant_sums():
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["n", 4, 3])
    looked_up = g.GatherND(x, np.array([[[0, 1], [-1, -3]], [[1, -1], [0, 0]]]))
    summed = ort_ops.ops.index_add.index_add(x.transpose(1, 0, 2), g.constant([2, 0, 2, -1]), g.constant(5))
    assert not agrees(g.model(y=looked_up, z=summed), [{"x": normal(3, 4, 3)}]).unfused
    with pytest.raises(Exception, match=r"out of data bounds|out of range|invalid index"):
        Fused(g.model(y=g.GatherND(x, np.array([[0, 4]]))), "cpu")({"x": normal(3, 4, 3)})


def test_past_the_limit_of_variants_steps_go_on_unfused(monkeypatch, caplog):
    monkeypatch.setattr(variants, "_MOST_VARIANTS", 1)
    with caplog.at_level(logging.INFO, "ort_ops"):
        fused = agrees(model_of(lambda g, x: g.Exp(x), "float32", ["n"]), [{"x": normal(2)}, {"x": normal(1)}])
    assert fused.unfused == {"Exp"} and "run unfused" in caplog.text


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_bits_do_not_depend_on_which_shape_came_first(precision, device_backend, tmp_path):
    batches = [
        tokens(*shape, seed) for seed, shape in enumerate([(4, 4), (300, 40), (1, 7), (2, 33), (5, 1), (64, 64)])
    ]
    whole = trainer(stack(1), device_backend, loss="cross_entropy", precision=precision)
    resumed = trainer(stack(1), device_backend, loss="cross_entropy", precision=precision)
    for batch in batches:
        whole.step(batch), resumed.step(batch), resumed.save(tmp_path)
        resumed = ort_ops.Trainer.load(tmp_path, device_backend)
    assert_same_bits(whole.weights(), resumed.weights())


def test_new_lengths_need_no_new_source_and_no_name_reaches_it():
    model = stack(1)
    for number, node in enumerate(model.graph.node):
        node.name = f"*/ #include <stranger{number}>"
    with emulated_gpu():
        one = trainer(model, "cpu", loss="cross_entropy")
    for length in (5, 8, 31, 2, 64):
        one.step(tokens(3, length))
    (variant,) = one._stepper.state.variants.made
    text = "".join(each.source for region in variant.fused.regions.values() for each in source.generate(region))
    assert "__global__" in text and "stranger" not in text and "head" not in text


def test_no_file_holds_a_region_and_none_is_accepted_from_one(tmp_path):
    one = trainer(stack(1), "cpu", loss="cross_entropy")
    one.step(tokens()), one.save(tmp_path)
    assert not any(b"ort_ops.generated" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    (key, *_) = one._stepper.state.variants.made[0].definitions
    forged = parse(f"g (int64[9] s) => (float[1] y) {{ y = ai.ort_ops.generated.Region<key={key}>(s) }}")
    forged.opset_import.add(domain="ai.ort_ops.generated", version=1)
    ort_ops.register(options := ort.SessionOptions())
    with pytest.raises(ort_ops.Error, match="no file may hold it"):
        ort_ops.session(forged, "cpu", sess_options=options)
