"""The rules for ONNX Runtime's own operators, against its schemas and its kernels."""

import dataclasses
import re

import numpy as np
import onnx
import onnx_ir
import pytest

import ort_ops
from ort_ops.ir.handled import HANDLED, runtime_default, runtime_schema
from ort_ops.ir.operator import DOMAINS
from ort_ops.ir.table import EXPANSIONS, RULES
from ort_ops.onnx_io import files
from ort_ops.passes.program import import_model
from ort_ops.testing.oracle import has_floats
from tests.autodiff.differences import RUNTIME_ERRORS, check, plain_session
from tests.rules.contrib_samples import drawn
from tests.rules.samples import MS, Sample, f, i, x
from tests.support import RANDOM, ROTATION, THOROUGH, assert_close, run

OPERATORS = sorted(op_type for _, op_type in HANDLED)
DRAWS = 100 if THOROUGH else 6
# All that the schemas have and the rules do not handle; docs/gradients.md lists it too.
REFUSED = {
    "MultiHeadAttention": {"past_sequence_length", "qk"},
    "GroupQueryAttention": {
        *"position_ids k_scale v_scale query_seqlens output_qk k_quant_type v_quant_type kv_cache_bit_width".split()
    },
}
# No CPU kernel takes these. tests/language/test_families.py compares them with PyTorch.
ONLY_ON_CUDA = {"q_norm_weight", "k_norm_weight", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"}


def spelled_out(model):
    """The model with each node replaced by its expansion."""
    program = import_model(files.load(model), lambda node: EXPANSIONS[node.domain, node.op_type](node))
    return onnx_ir.serde.serialize_model(program.export(program.outputs))


def compare_with_kernel(sample, shapes):
    model, feeds, wrt = sample.build(shapes)
    if sample.domain:  # the one in the default domain has a rule instead
        expected = run(plain_session(model), feeds)
        for name, actual in run(spelled_out(model), feeds).items():
            if has_floats(actual):
                assert_close(actual, expected[name], 1e-4, name)
    assert check(model, feeds, [name for name in wrt if feeds[name].size]) > 0


def fused(op_type, inputs, outputs=1, **attributes):
    return Sample(op_type, inputs, attributes, outputs, domain=MS, needs_rank=True)


def differentiate(sample, shapes="static"):
    model, feeds, wrt = sample.build(shapes)
    return run(ort_ops.grad(model, "out0", wrt), feeds)


@pytest.mark.parametrize("op_type", OPERATORS)
def test_random_nodes_agree_with_the_kernel(op_type):
    for seed in range(ROTATION, ROTATION + DRAWS):
        sample, shapes = drawn(op_type, seed), ("static", "dynamic")[seed % 2]
        print(sample, shapes)  # shown for a failure
        compare_with_kernel(sample, shapes)


def test_every_rule_for_an_operator_that_onnx_lacks_is_declared():
    keys = {*RULES, *EXPANSIONS}
    assert {key for key in keys if key[0] not in DOMAINS and not onnx.defs.has(key[1], key[0])} == set(HANDLED)


@pytest.mark.parametrize("key", HANDLED, ids=lambda key: key[1])
def test_declaration_matches_the_runtimes_schema(key):
    handled, schema = HANDLED[key], runtime_schema(*key)
    assert schema.since_version == 1
    for declared, formals in ((handled.inputs, schema.inputs), (handled.outputs, schema.outputs)):
        assert len(declared) <= len(formals)
        assert all(name in (formal.name, "-") for name, formal in zip(declared, formals, strict=False))
    stated = {*schema.attributes, *(formal.name for formal in (*schema.inputs, *schema.outputs))}
    declared = {*handled.inputs, *handled.outputs, *handled.attributes, *handled.only_at} - {"-"}
    assert stated ^ declared == REFUSED.get(key[1], set())
    assert all(runtime_default(*key, name) in (None, default) for name, default in handled.only_at.items())


@pytest.mark.parametrize("key", HANDLED, ids=lambda key: key[1])
def test_random_nodes_use_all_that_is_declared(key):
    handled, used = HANDLED[key], set()
    for sample in (drawn(key[1], seed) for seed in range(100)):
        used.update(name for name, given in zip(handled.inputs, sample.inputs, strict=False) if given is not None)
        used.update(handled.outputs[: sample.outputs], sample.attributes)
    assert used == {*handled.inputs, *handled.outputs, *handled.attributes, *handled.only_at} - {"-", *ONLY_ON_CUDA}


@pytest.mark.parametrize("key", HANDLED, ids=lambda key: key[1])
@pytest.mark.parametrize("kind", ["attribute", "input", "output"])
def test_what_a_later_runtime_adds_is_refused(key, kind):
    model, _, wrt = drawn(key[1], 0).build("dynamic")
    node, schema = model.graph.node[0], runtime_schema(*key)
    if kind == "attribute":
        node.attribute.append(onnx.helper.make_attribute("window", 7))
        named = "its attribute `window` = 7"
    else:
        ports, count = getattr(node, kind), len(getattr(schema, f"{kind}s"))
        ports.extend([*[""] * (count - len(ports)), "in0" if kind == "input" else "added"])
        named = f"its {kind} {count}"
    with pytest.raises(ort_ops.Error, match=f"{named}; export the model without it"):
        ort_ops.grad(model, "out0", wrt)


@pytest.mark.parametrize("op_type", ["QuickGelu", "FastGelu"])  # the second is recognised as one of ours
def test_a_trainer_names_what_is_refused(op_type):
    g = ort_ops.Builder()
    y = g.op(op_type, g.input("x", "float32", ["n", 3]) @ g.weight("w", x(3, 2)), domain=MS, window=7)
    with pytest.raises(ort_ops.Error, match="its attribute `window` = 7"):
        ort_ops.Trainer(g.model(y=y), loss="mse").step({"x": x(4, 3), "target": x(4, 2)})


def test_an_undeclared_attribute_may_be_given_at_the_runtimes_default(monkeypatch):
    monkeypatch.setitem(HANDLED, (MS, "QuickGelu"), dataclasses.replace(HANDLED[MS, "QuickGelu"], attributes=()))
    assert differentiate(fused("QuickGelu", [f([0])], alpha=1.702))["in0_grad"] == 0.5
    with pytest.raises(ort_ops.Error, match="`alpha` = 2"):
        differentiate(fused("QuickGelu", [f([0])], alpha=2.0))


def test_a_users_rule_is_not_held_to_our_declaration(monkeypatch):
    sample = fused("RotaryEmbedding", [x(1, 2, 4), i([0]), x(3, 2), x(3, 2)], scale=2.0)
    monkeypatch.setitem(RULES, (MS, "RotaryEmbedding"), lambda node, dy: [dy * node.attribute("scale"), *[None] * 3])
    model, feeds, _ = sample.build("static")
    assert np.all(run(ort_ops.grad(model, "out0", ["in0"]), feeds)["in0_grad"] == 2)


def attention(queries, keys, *more, **options):
    return fused("MultiHeadAttention", [x(2, queries, 4), x(2, keys, 4), x(2, keys, 4), *more], num_heads=2, **options)


def rotary(**attributes):
    return fused("RotaryEmbedding", [x(1, 3, 8), i([[1, 4, 2]]), x(5, 4), x(5, 4)], num_heads=1, **attributes)


def grouped_product(zero_points, bits=4):
    levels, groups = np.arange(8 * bits, dtype=np.uint8).reshape(2, 2, -1), np.arange(32, dtype=np.int32) % 2
    inputs = [x(3, 32), levels, x(2, 2) / 8, zero_points, groups]
    return fused("MatMulNBits", inputs, K=32, N=2, bits=bits, block_size=16)


PAST = [None, None, None, x(2, 2, 2, 2), x(2, 2, 2, 2)]
MORE_QUERIES_THAN_KEYS = attention(5, 3, unidirectional=1)
# The CPU's kernel and CUDA's compute different things for these.
DISPUTED = [
    attention(3, 5, unidirectional=1),
    MORE_QUERIES_THAN_KEYS,
    attention(2, 3, *PAST, outputs=3, unidirectional=1),
    grouped_product(i([[0x3A], [0xC1]], np.uint8)),
    grouped_product(x(2, 2)),
]
# Each kernel does something here that its schema does not suggest.
SURPRISING = [
    attention(3, 3, unidirectional=2),
    rotary(rotary_embedding_dim=4),
    rotary(interleaved=2),
    dataclasses.replace(
        fused("EmbedLayerNormalization", [i([[0, 2]], np.int32), None, x(3, 4), x(2, 4), x(2, 4), x(4), x(4)], 2),
        always_static=range(2, 7),
    ),
]


@pytest.mark.parametrize("shapes", ["static", "dynamic"])
@pytest.mark.parametrize("sample", [*DISPUTED, *SURPRISING], ids=str)
def test_the_gradient_follows_the_kernel(sample, shapes):
    compare_with_kernel(sample, shapes)


@pytest.mark.parametrize("shapes", ["static", "dynamic"])
@pytest.mark.parametrize("sample", DISPUTED, ids=str)
def test_the_gradient_follows_the_kernel_of_its_device(sample, shapes, device_backend):
    model, feeds, wrt = sample.build(shapes)
    seed = RANDOM.normal(size=run(model, feeds)["out0"].shape).astype(np.float32)
    differentiated, feeds = ort_ops.grad(model, "out0", wrt, output_grad=True), {**feeds, "out0_grad": seed}
    if sample is MORE_QUERIES_THAN_KEYS and device_backend == "cuda":
        with pytest.raises(Exception, match="more causal queries than keys"):
            run(differentiated, feeds, device_backend)
        return
    found = run(differentiated, feeds, device_backend)
    # The output is linear in the values or the scales, so their gradient gives it back with no rounded difference.
    slope = sum((found[f"{name}_grad"] * feeds[name]).sum() for name in ("in2", "in7") if name in feeds)
    assert slope == pytest.approx((found["out0"] * seed).sum(), abs=1e-3)


SHAPE_FAULTS = [
    (attention(2, 2, *PAST), "its past needs the outputs `present_key` and `present_value`"),
    (fused("FusedMatMul", [x(2, 3), x(2)], transA=1), "make `B` a matrix of one column"),
]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        *SHAPE_FAULTS,
        (fused("Attention", [x(1, 2, 4), x(4, 12)], num_heads=2, do_rotary=1), "`do_rotary` = 1"),
        (fused("Attention", [x(1, 2, 4), x(4, 12)], num_heads=2, past_present_share_buffer=1), "share_buffer` = 1"),
        (attention(2, 2, *PAST, i([1], np.int32), outputs=3), "its input `past_sequence_length`"),
        (attention(2, 2, outputs=4), "its output `qk`"),
        (fused("MultiHeadAttention", [x(1, 2, 2, 3, 2)], num_heads=2), "packing `value`"),
        (rotary(scale=2.0, is_packed_batching=1), "`is_packed_batching` = 1 and its attribute `scale` = 2.0"),
        (rotary(rotary_embedding_dim=5), "an odd `rotary_embedding_dim`"),
        (grouped_product(None, bits=2), "`g_idx` at 2 bits"),
        (fused("MatMulNBits", [x(2, 16), np.zeros((0, 1, 8), np.uint8), x(2, 1)], K=16, N=2, block_size=16), "empty"),
        (fused("SkipLayerNormalization", [x(1, 2, 3), x(2, 2, 3), x(3)]), "element count does not fit"),
    ],
    ids=str,
)
def test_refusals_name_their_cause(sample, message):
    model, _, wrt = sample.build("static")
    with pytest.raises(ort_ops.Error, match=re.escape(message)):
        ort_ops.grad(model, "out0", wrt)


@pytest.mark.parametrize(("sample", "message"), SHAPE_FAULTS, ids=str)
def test_sizes_that_show_only_at_run_time_are_refused_then(sample, message):
    model, feeds, wrt = sample.build("dynamic")
    session = plain_session(ort_ops.grad(model, "out0", wrt))
    with pytest.raises(RUNTIME_ERRORS, match=re.escape(message)):
        session.run(None, feeds)
