"""Graphs that the web passes were not written for: single nodes of every kind, and exported architectures."""

import numpy as np
import onnx
import pytest

import ort_ops
from tests import helpers
from tests.rules.samples import SAMPLES
from tests.support import ROTATION, THOROUGH, assert_close, run
from tests.web.cases import Case, losses_of
from tests.web.plain_loop import PlainLoop

pytestmark = pytest.mark.filterwarnings("ignore")
STRIDE = 1 if THOROUGH else 25


@pytest.mark.parametrize("sample", SAMPLES[ROTATION % STRIDE :: STRIDE], ids=str)
def test_a_single_node(sample):
    model, feeds, wrt = sample.build("static")
    output = run(model, feeds)["out0"]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feeds[name], name) for name in wrt)
    del model.graph.input[:]
    model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, output.shape))
    options = {"output": "out0", "loss": lambda y, target: (y * target).sum(), "trainable": wrt}
    options |= {"optimizer": ort_ops.optim.SGD(momentum=0.5), "batch_norm": "frozen", "tie": False}
    case, batch = Case(model, [], options), {"target": helpers.normal(*output.shape)}
    trainer, loop = case.trainer("standard"), PlainLoop(case.file())
    assert loop.step(batch) == pytest.approx(float(trainer.step(batch)), rel=1e-4, abs=1e-4)
    for name, expected in trainer.state().items():
        assert_close(loop.state[name], expected, 1e-4, name)


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"] if THOROUGH else ["legacy"])
@pytest.mark.parametrize("name", ["resnet18", "unet", "lstm", "gru", "gpt2", "llama"])
def test_an_exported_architecture(name, exporter, tmp_path):
    torch = pytest.importorskip("torch")
    from tests.rules.test_pytorch_models import ARCHITECTURES, export

    torch.manual_seed(0)
    build, draw = ARCHITECTURES[name]
    module, x = build().eval(), draw(3)
    export(module, x, exporter, tmp_path / "model.onnx")
    batch = {"x": x.numpy(), "target": helpers.normal(*module(x).shape)}
    case = Case(tmp_path / "model.onnx", [batch], {"loss": "mse", "optimizer": "sgd", "lr": 0.001, "split": True})
    # Only one update: in a deep net on three images, a Relu that rounds the other way soon parts any two runs.
    found, expected = losses_of(PlainLoop(case.file()), [batch], 2), losses_of(case.trainer(), [batch], 2)
    assert found[0] == pytest.approx(expected[0], 1e-5) and np.diff(found) == pytest.approx(np.diff(expected), 0.005)
