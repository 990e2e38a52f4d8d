"""Weight gradients of whole models against PyTorch's."""

from functools import cache

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import ort_ops
from tests.support import assert_close, run

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from tests.rules.architectures import ARCHITECTURES  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def export(module, example, exporter, path):
    if exporter == "dynamo":
        has_batch_norm = any(isinstance(part, torch.nn.BatchNorm2d) for part in module.modules())  # it would be folded
        shapes = ({0: torch.export.Dim.AUTO},)
        options = {"dynamo": True, "dynamic_shapes": shapes, "optimize": not has_batch_norm}
    else:
        options = {
            "dynamo": False,
            "dynamic_axes": {"x": {0: "batch"}, "y": {0: "batch"}},
            "do_constant_folding": False,
        }
        options["training"] = torch.onnx.TrainingMode.PRESERVE
    torch.onnx.export(module, (example,), path, input_names=["x"], output_names=["y"], verbose=False, **options)


def expected_gradients(module, output):
    """A random gradient for the output, and PyTorch's for each parameter, all computed in float64."""
    seed = torch.randn(output.shape)
    parameters = dict(module.named_parameters())
    gradients = torch.autograd.grad(output, list(parameters.values()), seed.double(), allow_unused=True)
    pairs = zip(parameters.items(), gradients, strict=True)
    return seed.numpy(), [(name, p.detach().float().numpy(), g.numpy()) for (name, p), g in pairs if g is not None]


def traced_gradient(weight, initializers, gradients):
    """Exporters rename, transpose, reorder, cut, join and untie weights, so each is traced by its random values."""
    copies = [
        turn(gradients[key]).reshape(weight.shape)
        for key in gradients
        for turn in (np.asarray, np.transpose)[: 1 + (weight.ndim == 2 and 1 not in weight.shape)]
        if initializers[key].size == weight.size and np.array_equal(turn(initializers[key]).ravel(), weight.ravel())
    ]
    if copies:
        return sum(copies)
    place, total = {value: index for index, value in np.ndenumerate(weight)}, np.zeros(weight.shape)
    for key, gradient in gradients.items():
        shared = np.isin(initializers[key], weight)
        for value, slope in (
            zip(initializers[key][shared], gradient[shared], strict=True) if shared.mean() > 0.2 else ()
        ):
            total[place[value]] += slope
    return total


def through_grad(path, feeds, of, seed, backend):
    found = run(ort_ops.grad(path, of, output_grad=True), {**feeds, f"{of}_grad": seed}, backend)
    return {name.removesuffix("_grad"): value for name, value in found.items() if name.endswith("_grad")}


def through_a_step(path, feeds, of, seed, backend):
    """With the fused operators. A first velocity is the gradient itself."""
    trains = any(
        a.name == "training_mode" and a.i
        for n in onnx.load(path, load_external_data=False).graph.node
        for a in n.attribute
    )
    options = {"batch_norm": "train" if trains else "frozen", "dropout": False, "split": False, "tie": False}
    optimizer = ort_ops.optim.SGD(momentum=0.5)
    one = ort_ops.Trainer(
        path, backend, threads=1, output=of, loss=lambda y, target: (y * target).sum(), optimizer=optimizer, **options
    )
    float(one.step({**feeds, "target": seed}))
    state, prefix = one._stepper.state, "state/momentum/"
    return {name.removeprefix(prefix): state.read(name) for name in state.names if name.startswith(prefix)}


def assert_gradients_match(path, feeds, of, seed, expected, backend):
    initializers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
    largest = max(np.abs(gradient).max() for _, _, gradient in expected)
    for way in (through_grad, through_a_step):
        gradients = way(path, feeds, of, seed, backend)
        for name, weight, gradient in expected:
            error = np.abs(traced_gradient(weight, initializers, gradients) - gradient).max()
            assert error <= 1e-3 * np.abs(gradient).max() + 1e-6 * largest, (way.__name__, name)


@cache
def exported(name, exporter, folder):
    torch.manual_seed(0)
    make, batch = ARCHITECTURES[name]
    module = make().train(name == "resnet18" and exporter == "torchscript")  # one with batch statistics
    with torch.no_grad():  # equal initializers would be merged
        for parameter in module.parameters():
            parameter += torch.randn_like(parameter) * (0.1 if parameter.ndim == 1 else 0.01)
    path = folder / f"{name}-{exporter}.onnx"
    export(module, batch(2), exporter, path)
    declared = onnx.load(path, load_external_data=False).graph.input[0].type.tensor_type.shape.dim[0]
    x = batch(declared.dim_value or 3)
    output = module.double()(x.double() if x.is_floating_point() else x)
    return path, {"x": x.numpy()}, "y", *expected_gradients(module, output)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_exported_architectures(name, exporter, device_backend, tmp_path_factory):
    assert_gradients_match(*exported(name, exporter, tmp_path_factory.getbasetemp()), device_backend)


@cache
def minilm():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    module = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    torch.manual_seed(0)
    mask = (torch.arange(9) < torch.tensor([[9], [4], [6]])).long()
    batch = {"input_ids": torch.randint(1000, 9000, (3, 9)), "attention_mask": mask, "token_type_ids": 1 - mask}
    output = module.double()(**batch).last_hidden_state
    return (
        path,
        {name: value.numpy() for name, value in batch.items()},
        "last_hidden_state",
        *expected_gradients(module, output),
    )


def test_minilm(device_backend):
    assert len(minilm()[-1]) == 101
    assert_gradients_match(*minilm(), device_backend)


def test_minilm_with_onnx_runtimes_fusions(device_backend):
    from onnxruntime.transformers.optimizer import optimize_model

    path, feeds, of, seed, _ = minilm()
    fused = optimize_model(path, "bert", num_heads=12, hidden_size=384, opt_level=0).model
    assert {"Attention", "SkipLayerNormalization", "BiasGelu"} <= {node.op_type for node in fused.graph.node}
    wrt = ["embeddings.position_embeddings.weight", "embeddings.LayerNorm.weight"]
    seed = seed * feeds["attention_mask"][..., None].astype(np.float32)
    actual, expected = (
        run(ort_ops.grad(model, of, wrt, output_grad=True), {**feeds, f"{of}_grad": seed}, device_backend)
        for model in (fused, path)
    )
    for name in wrt:
        assert_close(actual[f"{name}_grad"], expected[f"{name}_grad"], 1e-3, name)
