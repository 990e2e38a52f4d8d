"""Our files and libraries away from this Python: in C++, in Node, and on older ONNX Runtimes.

Each needs an installation that an environment variable names; .ci/run makes them all.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_ops
from tests.serving.model import descend, feeds, loss_and_gradient, model

ROOT = Path(__file__).parents[2]
GIVEN = feeds()
LOSS, GRADIENT = loss_and_gradient(GIVEN)


def installation(variable, what):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to {what}")
    return Path(os.environ[variable])


def compile_against(prefix, source, program):
    include = next(prefix.rglob("onnxruntime_c_api.h")).parent
    flags = ["-std=c++17", "-Wall", "-Werror", f"-I{include}", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    subprocess.run([os.environ.get("CXX", "c++"), source, *flags, "-lonnxruntime", "-o", program], check=True)
    return program


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    prefix = installation("ORT_OPS_CPP_RUNTIME", "a prefix with ONNX Runtime for C++, such as conda's onnxruntime-cpp")
    return compile_against(prefix, ROOT / "examples/serve_and_train.cc", tmp_path_factory.mktemp("cpp") / "program")


def call(program, folder, *arguments, given=GIVEN):
    for name, array in given.items():
        array.tofile(folder / name)
    inputs = [f"{name}={'x'.join(map(str, array.shape))}={name}" for name, array in given.items()]
    done = subprocess.run([program, *arguments, *inputs], cwd=folder, capture_output=True, text=True)
    return done, [(name, list(map(float, rest))) for name, *rest in map(str.split, done.stdout.splitlines())]


@pytest.fixture(params=["none", "cpu", "cuda"])
def library(request):
    try:
        return "-" if request.param == "none" else ort_ops.library_path(request.param)
    except ort_ops.Error as error:
        pytest.skip(str(error))


def test_cpp_serves(program, library, tmp_path):
    ort_ops.grad(model(), path=tmp_path / "model.onnx")
    done, printed = call(program, tmp_path, library, "serve", "model.onnx")
    assert done.returncode == 0, done.stderr
    assert dict(printed) == {"loss": pytest.approx([LOSS], 1e-5), "gate_grad": pytest.approx(GRADIENT, 1e-5)}


def test_cpp_trains(program, library, tmp_path):
    ort_ops.training_model(model(), loss=None, optimizer="sgd", lr=0.01, path=tmp_path / "step.onnx")
    done, printed = call(program, tmp_path, library, "train", "step.onnx", "20")
    if library == "-" and "ThisRuntimeIgnoresFunctionOverloads" in done.stderr:
        onnx.save(ort_ops.lower(tmp_path / "step.onnx"), tmp_path / "step.onnx")
        done, printed = call(program, tmp_path, library, "train", "step.onnx", "20")
    losses, gate = descend(GIVEN, 20, 0.01)
    assert done.returncode == 0, done.stderr
    assert printed == [
        *(("loss", pytest.approx([loss], 1e-4)) for loss in losses),
        ("weight/gate", pytest.approx(gate, 1e-4)),
    ]
    failed, _ = call(
        program, tmp_path, library, "train", "step.onnx", "1", given={**GIVEN, "labels": GIVEN["labels"] + 2}
    )
    assert failed.returncode == 1
    assert ("Step 1 has status" if library == "-" else "but labels must be 0 or 1") in failed.stderr


REGISTER = """
#include <onnxruntime_cxx_api.h>
#include <cstdio>
int main(int, char** words) {
  try { Ort::SessionOptions().RegisterCustomOpsLibrary(words[1]); } catch (const Ort::Exception& e) { puts(e.what()); }
}
"""


def test_too_old_a_cpp_runtime_gets_a_message(tmp_path):
    prefix = installation("ORT_OPS_TOO_OLD_CPP_RUNTIME", "a prefix with ONNX Runtime 1.16 for C++")
    (tmp_path / "register.cc").write_text(REGISTER)
    program = compile_against(prefix, tmp_path / "register.cc", tmp_path / "register")
    assert "ort-ops needs ONNX Runtime 1." in subprocess.check_output([program, ort_ops.library_path("cpu")], text=True)


@pytest.mark.parametrize("lowered", [False, True])
def test_onnxruntime_web(lowered, tmp_path):
    modules = installation("ORT_OPS_NODE_MODULES", "a node_modules folder with onnxruntime-web")
    (tmp_path / "node_modules").symlink_to(modules)
    shutil.copy(ROOT / "examples/serve.mjs", tmp_path)
    gradient = ort_ops.grad(model())
    onnx.save(ort_ops.lower(gradient) if lowered else gradient, tmp_path / "model.onnx")
    tensors = {name: {"type": a.dtype.name, "dims": a.shape, "data": a.ravel().tolist()} for name, a in GIVEN.items()}
    (tmp_path / "feeds.json").write_text(json.dumps(tensors))
    printed = subprocess.check_output(["node", "serve.mjs", "model.onnx", "feeds.json"], cwd=tmp_path)
    assert json.loads(printed) == {"loss": pytest.approx([LOSS], 1e-5), "gate_grad": pytest.approx(GRADIENT, 1e-5)}


TRAIN = """
import json, onnxruntime, ort_ops
from tests.serving.model import feeds, model
results = {"version": onnxruntime.__version__}
for backend in ("cpu", "python", "standard"):
    try:
        trainer = ort_ops.Trainer(model(), loss=None, optimizer="sgd", lr=0.01, backend=backend)
        results[backend] = [float(trainer.step(feeds())) for _ in range(5)]
    except ort_ops.Error as error:
        results[backend] = str(error)
print(json.dumps(results))
"""


def printed_on(folder, script=TRAIN):
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    return json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment))


def test_the_oldest_runtime_that_we_claim():
    results = printed_on(installation("ORT_OPS_OLDEST_RUNTIME", "a folder with the Python package onnxruntime 1.23"))
    assert results.pop("version").startswith("1.23.")
    for losses in results.values():
        np.testing.assert_allclose(losses, descend(GIVEN, 5, 0.01)[0], rtol=1e-5)


WITHOUT_PLUGIN = """
import json, numpy as np, ort_ops
from tests.helpers import classification, network, plain_session
g = ort_ops.Builder()
x = g.input("x", "float32", [1, 1])
model = g.model(**{f"sigma{sigma}": ort_ops.ops.smooth_l1_loss(x, x * 0, sigma=sigma) for sigma in (1, 2)})
feeds = {"x": np.full((1, 1), 0.5, np.float32)}
results = {"plugin": [y.item() for y in ort_ops.session(model, "cpu").run(None, feeds)]}
try:
    plain_session(model)
except Exception as error:
    results["plain"] = str(error)
step = ort_ops.training_model(network(), loss="cross_entropy")
results["step"] = plain_session(step).run(["loss"], classification())[0].item()
results["trainer"] = float(ort_ops.Trainer(network(), "cpu", loss="cross_entropy").step(classification()))
print(json.dumps(results))
"""


def test_a_runtime_that_ignores_overloads_never_mixes_variants_up():
    folder = installation("ORT_OPS_OLDEST_RUNTIME", "a folder with the Python package onnxruntime 1.23")
    results = printed_on(folder, WITHOUT_PLUGIN)
    assert results["plugin"] == [0.125, 0.375]
    assert "OrUse_ort_ops_lower" in results["plain"]
    assert results["step"] == pytest.approx(results["trainer"], 1e-5)


def test_too_old_a_runtime_gets_a_message():
    results = printed_on(installation("ORT_OPS_TOO_OLD_RUNTIME", "a folder with the Python package onnxruntime 1.22"))
    message = f"ort-ops needs ONNX Runtime 1.23 or newer, but this is {results.pop('version')}. Upgrade it."
    assert set(results.values()) == {message}
