"""Choosing back ends, and what a session does when things go wrong."""

import ctypes
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_ops
from ort_ops.errors import BackendError
from ort_ops.ops.index_add import index_add
from ort_ops.runtime import backends, libraries
from ort_ops.runtime import cuda_driver as driver
from ort_ops.runtime.session import choose_backend
from tests.support import open_session, parse, run

CPU = ["CPUExecutionProvider"]
HUBER = "g(float[n] x, int64[n] y) => (float[n] z) { [loss] h = ai.ort_ops.ModifiedHuberLoss(x, y) z = Add(h, x) }"
GOOD = {"x": np.array([0, 2], np.float32), "y": np.array([1, 0])}


def huber(opset=11):
    return onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["": {opset}, "ai.ort_ops": 1]> {HUBER}')


@pytest.fixture
def without(monkeypatch):
    def break_backends(*names):
        monkeypatch.setattr(backends, "problem", lambda name: "It is broken." if name in names else None)

    return break_backends


def test_a_session_is_an_inference_session(backend):
    session = ort_ops.session(huber(), backend)
    assert isinstance(session, ort.InferenceSession)
    assert (backends.CUDA in session.get_providers()) == (backend == "cuda")
    assert session.run(None, GOOD)[0].tolist() == [1, 10]


def test_auto_falls_back_but_a_named_back_end_does_not(without):
    without("cuda", "cpu")
    assert ort_ops.session(huber()).backend == "standard"
    for arguments in ({"backend": "cpu"}, {"backend": "cuda"}, {"providers": [backends.CUDA]}):
        with pytest.raises(ort_ops.Error, match=r"back end does not work here\. It is broken"):
            ort_ops.session(huber(), **arguments)


def test_unknown_back_end():
    with pytest.raises(ort_ops.Error, match="Did you mean 'cuda'"):
        ort_ops.session(huber(), "CUDA")


def test_a_library_that_was_not_built_says_why(tmp_path, monkeypatch):
    (tmp_path / "cuda.missing.txt").write_text("nvcc was not found.")
    monkeypatch.setattr(libraries, "_folders", lambda: [tmp_path])
    with pytest.raises(ort_ops.Error, match=r"The cuda library was not built\. nvcc was not found\. Reinstall"):
        ort_ops.library_path("cuda")


def test_a_session_of_your_own(device_backend, python):
    options = ort.SessionOptions()
    for _ in range(2):
        ort_ops.register(options, device_backend)
    session = ort.InferenceSession(huber().SerializeToString(), options, backends.default_providers(device_backend))
    assert session.run(None, GOOD)[0].tolist() == [1, 10]
    with pytest.raises(ort_ops.Error, match="Make new SessionOptions"):
        ort_ops.session(huber(), "python", sess_options=options)


def test_the_kernel_runs_rather_than_the_function(device_backend):
    model = ort_ops.grad(huber(), wrt="x")
    for function in model.functions:
        for node in function.node:
            node.op_type = {"Mul": "Add"}.get(node.op_type, node.op_type)
    options = ort.SessionOptions()
    ort_ops.register(options, device_backend)
    session = ort.InferenceSession(model.SerializeToString(), options, backends.default_providers(device_backend))
    assert [each.tolist() for each in session.run(None, GOOD)] == [[1, 10], [-1, 5]]


def test_lowered_model_has_only_standard_operators():
    model = ort_ops.lower(ort_ops.grad(huber(), wrt="x"))
    onnx.checker.check_model(model, full_check=True)
    assert ([entry.domain for entry in model.opset_import], list(model.functions)) == ([""], [])
    session = ort.InferenceSession(model.SerializeToString(), providers=CPU)
    assert [each.tolist() for each in session.run(None, GOOD)] == [[1, 10], [-1, 5]]


@pytest.fixture
def two_gpus(monkeypatch):
    """A driver and a library, of which the latter runs only on GPU 1."""
    asked = []

    def probe(device):
        asked.append(device)
        if device != 1:
            raise BackendError("It was built for other GPUs.")

    monkeypatch.setattr(backends, "gpu_count", lambda: 2)
    monkeypatch.setattr(backends, "_probe_cuda", probe)
    monkeypatch.setattr(backends, "problem", backends.problem.__wrapped__)
    return asked


def test_a_gpu_that_cannot_be_used_is_never_passed_over_in_silence(two_gpus):
    with pytest.warns(UserWarning, match=r"has a GPU, but the cpu back end runs instead\. It was built for other GPUs"):
        assert ort_ops.session(huber()).backend == "cpu"
    with warnings.catch_warnings(action="error"):
        ort_ops.session(huber(), "cpu")
        ort_ops.session(huber(), providers=CPU)


def test_the_gpu_that_is_asked_for_is_the_one_that_is_tried(two_gpus):
    assert choose_backend("auto", [(backends.CUDA, {"device_id": 1}), *CPU]) == "cuda"
    assert two_gpus == [1]


def test_a_gpu_that_is_not_there_is_named(cuda):
    with pytest.raises(ort_ops.Error, match="sees no GPU 99"):
        ort_ops.session(huber(), cuda, providers=[(backends.CUDA, {"device_id": 99})])


@pytest.mark.parametrize(
    ("keywords", "tf32"),
    [
        ({"providers": [backends.CUDA, *CPU]}, "0"),
        ({"providers": [(backends.CUDA, {"device_id": 0})]}, "0"),
        ({"providers": [backends.CUDA, *CPU], "provider_options": [{"device_id": 0}, {}]}, "0"),
        ({"providers": [(backends.CUDA, {"use_tf32": 1})]}, "1"),
    ],
)
@pytest.mark.parametrize("name", ["cuda", "standard"])
def test_listing_providers_keeps_tf32_off_and_results_repeatable(cuda, name, keywords, tf32):
    session = ort_ops.session(huber(), name, **keywords)
    found = session.get_provider_options()[backends.CUDA]
    assert (found["use_tf32"], found["cudnn_conv_algo_search"]) == (tf32, "HEURISTIC")
    assert session.get_session_options().use_deterministic_compute


@pytest.mark.parametrize("name", ["cpu", "python"])
def test_a_bad_request_fails_alone(name):
    if problem := backends.problem(name):
        pytest.skip(problem)
    session = open_session(huber(), name)

    def request(label):
        try:
            return session.run(None, {**GOOD, "y": np.array([1, label])})[0].tolist()
        except ort_ops.Error as error:
            return str(error)

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(request, [0, 3] * 100))
    assert answers == [[1, 10], "ModifiedHuberLoss 'loss': Y[1] is 3, but labels must be 0 or 1."] * 100


def test_a_newer_version_of_our_domain_is_refused():
    model = huber()
    model.opset_import[1].version = 2
    with pytest.raises(ort_ops.Error, match=r"needs version 2 of ai\.ort_ops.*Upgrade"):
        ort_ops.session(model)


def test_our_operators_inside_a_branch_and_a_function(backend):
    model = parse(
        """g(bool c, float[2] x) => (float[2] y) { y = If(c) <
            then_branch = t() => (float[2] r) { r = my.Square(x) }, else_branch = e() => (float[2] r) { r = Neg(x) }> }
        <domain: "my", opset_import: ["ai.ort_ops": 1]> Square(a) => (b) { b = ai.ort_ops.ElementwiseMul(a, a) }""",
        my=1,
    )
    found = run(ort_ops.grad(model, wrt="x"), {"c": np.array(True), "x": GOOD["x"]}, backend)
    assert (found["y"].tolist(), found["x_grad"].tolist()) == ([0, 4], [0, 4])


def in_a_new_process(code):
    imports = "import numpy as np, ort_ops\nfrom tests.runtime.test_sessions import GOOD, huber\n"
    return subprocess.check_output([sys.executable, "-c", imports + code], cwd=Path(__file__).parents[2], text=True)


def test_ctrl_c_inside_a_python_operator_does_not_abort(python):
    code = """
import sys
def interrupt(y):
    raise KeyboardInterrupt
sys.modules["ort_ops.ops.modified_huber_loss"]._reference_sign = interrupt
try:
    ort_ops.session(huber(), "python").run(None, GOOD)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert in_a_new_process(code) == "interrupted\n"


def test_python_operators_beside_a_users_own(python):
    code = """
import onnx, onnxruntime as ort, onnxruntime_extensions as extensions
extensions.onnx_op(op_type="Twice")(lambda x: x * 2)
options = ort.SessionOptions()
options.register_custom_ops_library(extensions.get_library_path())
text = '<ir_version: 8, opset_import: ["": 13, "ai.onnx.contrib": 1]> g(float[2] x) => (float[2] y) {y = ai.onnx.contrib.Twice(x)}'
own = ort.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options, ["CPUExecutionProvider"])
print(ort_ops.session(huber(), "python").run(None, GOOD)[0], own.run(None, {"x": GOOD["x"]})[0])
"""
    assert in_a_new_process(code) == "[ 1. 10.] [0. 4.]\n"


def test_a_failing_operator_with_a_bound_output_is_an_error(backend):
    g = ort_ops.Builder()
    x, y = g.input("x", "float64", ["n", 1]), g.input("y", "float64", ["m", 1])
    session, out = ort_ops.session(g.model(out=ort_ops.ops.smooth_l1_loss(x, y)), backend), np.zeros((2, 1))
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.zeros((2, 1)))
    binding.bind_cpu_input("y", np.zeros((3, 1)))
    binding.bind_output("out", "cpu", 0, np.float64, out.shape, out.ctypes.data)
    with pytest.raises(Exception, match=r"Y has shape \[3, 1\]" if backend != "standard" else "shape"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("limit", [None, 32 << 20])
def test_scratch_memory_that_the_gpu_lacks_is_an_error(cuda, limit):
    """The result takes a quarter of the memory, and the table of offsets behind it more than all."""
    if limit and libraries.runtime_version() < (1, 28):
        pytest.skip("cuda: an older ONNX Runtime aborts")
    total = ctypes.c_size_t()
    driver.call("cuDeviceTotalMem_v2", ctypes.byref(total), 0)
    providers = [(backends.CUDA, {"gpu_mem_limit": limit} if limit else {})]
    g = ort_ops.Builder()
    out = index_add(g.input("x", "float16", ["n"]), g.input("at", "int64", ["n"]), g.input("rows", "int64", []))
    session = ort_ops.session(g.model(out=out), cuda, providers=providers)
    feeds = {"x": np.ones(10**5, np.float16), "at": np.arange(10**5)}
    with pytest.raises(ort_ops.Error, match="Available memory of" if limit else "Failed to allocate memory"):
        session.run(None, {**feeds, "rows": np.array((limit or total.value) // 8 + 1)})
    assert session.run(None, {**feeds, "rows": np.array(10**5)})[0].all()
