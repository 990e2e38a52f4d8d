"""The packed npm package on onnxruntime-node, on WebAssembly and on WebGPU, against the Python Trainer."""

import itertools

import numpy as np
import onnx
import pytest
import safetensors.numpy

import ort_ops
from tests import helpers
from tests.support import THOROUGH, assert_close
from tests.web.cases import Case, cases, losses_of
from tests.web.conftest import write_job

pytestmark = pytest.mark.filterwarnings("ignore:The step has . loops")


# A software GPU takes up to minutes for a case.
ON_WEBGPU = list(cases()) if THOROUGH else ["network", "cnn"]
PAIRS = [*itertools.product(["node", "wasm"], cases()), *itertools.product(["webgpu"], ON_WEBGPU)]


@pytest.mark.parametrize(("runtime", "name"), PAIRS, indirect=["runtime"], scope="session")
def test_it_trains_evaluates_predicts_and_exports_as_python_does(name, runtime, tmp_path):
    case = cases()[name]
    write_job(tmp_path, case.file(), case.batches)
    seen, trainer = runtime("train", tmp_path, count=50), case.trainer()
    expected = losses_of(trainer, case.batches)
    print("largest difference", np.abs(np.subtract(seen["losses"], expected)).max())
    assert seen["losses"] == pytest.approx(expected, abs=1e-4) and seen["steps"] == 50
    assert np.mean(expected[-5:]) < np.mean(expected[:5])

    trainer.load_state(tmp_path / "state.safetensors")
    assert seen["evaluated"] == pytest.approx(trainer.evaluate(case.batches), abs=1e-5)
    exported = onnx.load(tmp_path / "exported.onnx")
    onnx.checker.check_model(exported, full_check=True)
    types = {
        each.name: onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
        for each in exported.graph.input
    }
    feeds = {name: case.batches[0][name].astype(dtype) for name, dtype in types.items()}
    output = helpers.predict(trainer.export(), **feeds)
    assert_close(helpers.predict(exported, **feeds), output, 1e-5)
    assert_close(np.reshape(seen["predicted"], output.shape), output, 1e-4)


@pytest.mark.parametrize("name", ["scheduled", "accumulated"])
def test_a_run_moves_from_python_to_javascript_and_back(name, runtime, tmp_path):
    case = cases()[name]
    write_job(tmp_path, case.file(), case.batches)
    first, last = case.trainer(), case.trainer()
    losses = losses_of(first, case.batches, 10)
    safetensors.numpy.save_file(first.state(), tmp_path / "given.safetensors")
    losses += runtime("train", tmp_path, count=10, first=10, resume=True, only_steps=True)["losses"]
    last.load_state((tmp_path / "state.safetensors").read_bytes())
    assert last.steps == 20
    losses += losses_of(last, case.batches, 10, first=20)
    assert losses == pytest.approx(losses_of(case.trainer(), case.batches, 30), abs=1e-4)


def test_nothing_leaks(runtime, tmp_path):
    """Each step makes 48 kB of state. A software GPU is too slow for all the steps, but its buffers can be counted."""
    count = 50 if runtime.name == "webgpu" and not THOROUGH else 10_000
    batch = {"x": helpers.normal(2, 64), "target": helpers.normal(2, 64)}
    file = ort_ops.training_model(helpers.linear(64, 64), loss="mse", runtime="web")
    write_job(tmp_path, file, [batch])
    seen = runtime("endure", tmp_path, count=count, warm_up=count // 5)
    growth = {name: seen["after"][name] - before for name, before in seen["before"].items()}
    print(growth)
    assert seen["steps"] == count * 6 // 5 and seen["refusals"] == ["InputError"]
    if runtime.name == "webgpu":
        assert growth["buffers"] <= 0 < seen["before"]["buffers"]
    else:
        assert growth["heapUsed"] < 2e6 and growth["external"] < 1e6 and growth["rss"] < 50e6


@pytest.mark.parametrize("runtime", ["webgpu"], indirect=True)
def test_only_the_batch_and_the_loss_cross_to_and_from_the_gpu(runtime, tmp_path):
    case = cases()["residual" if THOROUGH else "cnn"]
    write_job(tmp_path, case.file(), case.batches[:1])
    seen, runs = runtime("endure", tmp_path, count=3, warm_up=2), 4
    up, down = ((seen["after"][way] - seen["before"][way]) / runs for way in ("uploaded", "downloaded"))
    print(up, down)
    batch_bytes = sum(array.size * 4 for array in case.batches[0].values())
    assert batch_bytes <= up < batch_bytes + 2000 and 0 < down < 200


@pytest.mark.parametrize("runtime", ["jsep"], indirect=True)
def test_the_webgpu_kernels_that_cannot_train_are_refused(runtime, tmp_path):
    write_job(tmp_path, cases()["lion"].file(), cases()["lion"].batches)
    with pytest.raises(AssertionError, match=r'BackendError.*lacks the WebGPU kernels.*"onnxruntime-web/webgpu"'):
        runtime("train", tmp_path, count=1)


@pytest.mark.parametrize("runtime", ["webgpu"], indirect=True)
def test_what_webgpus_kernels_get_wrong_is_avoided(runtime, tmp_path):
    g = ort_ops.Builder()
    x = g.input("x", "float32", [4, 2, 5, 4]) * g.weight("gain", helpers.normal(2, 5, 4))
    y = g.Conv(x, g.weight("multiplier", helpers.normal(4, 1, 3, 3)), group=2, pads=[1] * 4)
    model = g.model(y=g.Where((y > -1) & (helpers.normal(1, 4, 1, 4) > 0), y, 0))
    batch = {"x": helpers.normal(4, 2, 5, 4), "target": helpers.normal(4, 4, 5, 4)}
    case = Case(model, [batch], {"loss": "mse", "optimizer": "sgd", "lr": 0.1})
    write_job(tmp_path, case.file(), case.batches)
    seen = runtime("train", tmp_path, count=3, only_steps=True)
    assert seen["losses"] == pytest.approx(losses_of(case.trainer(), case.batches, 3), abs=1e-4)
