"""Whatever the recognisers make of a sample node, or of one of ONNX's node tests, has the same results and gradients."""

import numpy as np
import onnx_ir
import pytest

import ort_ops
from ort_ops.ir.operator import DOMAINS
from ort_ops.ir.value import live_nodes
from ort_ops.onnx_io import files
from ort_ops.passes.program import import_model
from ort_ops.passes.recognise import recognise
from tests.rules.node_tests import ONE_EXPANDED_IN, node_tests
from tests.rules.samples import SAMPLES
from tests.rules.test_onnx_node_tests import REFUSED
from tests.support import assert_close, is_float, run

pytestmark = pytest.mark.filterwarnings("ignore:.*does not depend on")
# Its values are nearly equal, so the scores' gradient cancels to about the rounding of the saved float16 output.
TOLERANCES = {"test_attention_local_window_ext_cache_float16_mask_expanded": 0.2}


def was_recognised_rightly(label, model, feeds, wrt, backend):
    program = import_model(files.load(model))
    outputs = list(program.outputs.values())
    recognise(program.builder)
    if not any(node.domain in DOMAINS for node in live_nodes(program.builder.nodes, outputs)[0]):
        return False
    fused, (of, value) = (
        onnx_ir.serde.serialize_model(program.export(program.outputs)),
        next(iter(run(model, feeds).items())),
    )
    seeded = {**feeds, f"{of}_grad": np.random.default_rng(0).normal(size=value.shape).astype(value.dtype)}
    found = run(ort_ops.grad(fused, of, wrt, output_grad=True), seeded, backend)
    tolerance = TOLERANCES.get(str(label), 2e-4 if value.itemsize > 2 else 2e-2)
    for name, expected in run(ort_ops.grad(model, of, wrt, output_grad=True), seeded).items():
        if is_float(expected):
            assert_close(found[name], expected, tolerance, f"{label}: {name}")
    return True


def fails_on_cuda_as_it_stands(test):
    """Attention's body finds a row with no key by its infinite maximum, which ONNX Runtime's CUDA ReduceMax never gives."""
    if not (test.name.startswith("test_attention") and "expanded" in test.name):
        return False
    return np.isnan(next(iter(run(test.model, test.feeds, "cuda").values()))).any()


def test_samples(device_backend):
    assert sum(was_recognised_rightly(sample, *sample.build("dynamic"), device_backend) for sample in SAMPLES) > 20


def test_node_tests(device_backend):
    tests = [test for test in node_tests(ONE_EXPANDED_IN) if test.name not in REFUSED]
    if device_backend == "cuda":
        tests = [test for test in tests if not fails_on_cuda_as_it_stands(test)]
    assert sum(was_recognised_rightly(t.name, t.model, t.feeds, t.wrt, device_backend) for t in tests) > 100
