"""Tiny models of each family, as the builder and Optimum write them, against PyTorch and PEFT."""

import re

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_ops
from ort_ops import optim
from tests.language.families import FAMILIES, built, exported, torch_model
from tests.support import RANDOM

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
TOKENS = RANDOM.integers(3, 259, (3, 13))
MASK = np.array([[1] * 13, [1] * 7 + [0] * 6, [0] * 4 + [1] * 9])
LABELS = np.where(MASK & (np.arange(13) > 4), TOKENS, -100)
BATCH = {"input_ids": TOKENS, "attention_mask": MASK, "target": LABELS}


def torch_loss(model):
    given = {
        "input_ids": TOKENS,
        "attention_mask": MASK,
        "labels": LABELS,
        "position_ids": (MASK.cumsum(1) - 1).clip(0),
    }
    if model.config.is_encoder_decoder:
        del given["position_ids"]
    return model(**{name: torch.tensor(array) for name, array in given.items()}).loss


def with_adapters(model, folder, **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options})
    model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.add_(torch.randn_like(weight) * 0.05 * ("lora_" in name))
    model.save_pretrained(folder)
    return model


def round_like_the_file(model, folder):
    """Each 4-bit matrix is what ONNX Runtime's own kernel makes of the identity."""
    proto, modules = onnx.load(folder / "model.onnx"), dict(model.named_modules())
    for node in (node for node in proto.graph.node if node.op_type == "MatMulNBits"):
        sizes = {each.name: each.i for each in node.attribute if each.name != "accuracy_level"}
        tensors = [each for each in proto.graph.initializer if each.name in node.input]
        dtype = next(each.data_type for each in tensors if "scales" in each.name)
        alone = onnx.helper.make_node(node.op_type, ["x", *node.input[1:]], ["y"], domain=node.domain, **sizes)
        ports = [[onnx.helper.make_tensor_value_info(name, dtype, None)] for name in "xy"]
        graph = onnx.helper.make_graph([alone], "one", *ports, tensors)
        one = onnx.helper.make_model(graph, opset_imports=proto.opset_import, ir_version=10)
        identity = np.eye(sizes["K"], dtype=onnx.helper.tensor_dtype_to_np_dtype(dtype))
        session = ort.InferenceSession(one.SerializeToString(), providers=["CPUExecutionProvider"])
        matrix = torch.tensor(session.run(None, {"x": identity})[0].T).float()
        path = re.sub(r"\.MatMul.*", "", node.name.strip("/").replace("/", ".")).replace(".attn.", ".self_attn.")
        if path in modules:
            modules[path].weight.data.copy_(matrix)
        elif path.endswith("qkv_proj"):
            weights = [modules[path.replace("qkv", part)].weight.data for part in "qkv"]
            for weight, rows in zip(weights, matrix.split(list(map(len, weights))), strict=True):
                weight.copy_(rows)
        else:  # Phi-3
            joined = modules[re.sub("(gate|up)_proj", "gate_up_proj", path)].weight.data
            joined.chunk(2)["up_proj" in path].copy_(matrix)
    return model


def assert_same_gradients(backend, model, folder, tmp_path, tolerance, *, trains=None, **adapters):
    """After a step of SGD at a rate of 1, the adapters have moved by their gradients."""
    adapted = with_adapters(model, tmp_path / "start", **adapters)
    lora = ort_ops.LoRA.from_peft(tmp_path / "start")
    trainer = ort_ops.Trainer(folder, backend, loss="next_token", lora=lora, optimizer=optim.SGD(1.0), **trains or {})
    before, expected = trainer.state(), torch_loss(adapted)
    expected.backward()
    assert trainer.evaluate(BATCH)["loss"] == pytest.approx(expected.item(), rel=tolerance)
    for _ in range(12):  # float16 may spend steps on finding its loss scale
        loss = float(trainer.step(BATCH))
        if (after := trainer.state())["state/updates"]:
            break
    assert loss == pytest.approx(expected.item(), rel=tolerance)
    moved = {}
    for adapter in trainer._run.adapters:
        module = adapter.module.replace("o_proj", "dense") if model.config.model_type == "phi" else adapter.module
        if model.config.model_type == "phi3":
            module = re.sub("(gate|up)_proj", "gate_up_proj", re.sub("[qkv]_proj", "qkv_proj", module))
        for name, part in zip(adapter.weights, ("A", "B", "magnitude_vector"), strict=False):
            moved.setdefault(f"{module}.lora_{part}", []).append((before[f"weight/{name}"] - after[f"weight/{name}"]).T)
    gradients = {name: each.grad.numpy() for name, each in adapted.named_parameters() if each.requires_grad}
    assert len(gradients) == len(moved)
    for name, parts in moved.items():
        found, wanted = (
            sum(parts) if name.endswith("A") else np.concatenate(parts),
            gradients[f"base_model.model.{name}.default.weight"],
        )
        assert np.linalg.norm(found - wanted) < 10 * tolerance * np.linalg.norm(wanted), name
    return trainer


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("precision", "provider"), [("fp32", "cpu"), ("fp16", "cuda")])
def test_adapters_get_pytorchs_gradients(device_backend, family, precision, provider, root, tmp_path):
    folder, tolerance = built(family, precision, provider, root), 1e-4 if precision == "fp32" else 3e-3
    assert_same_gradients(device_backend, torch_model(family), folder, tmp_path, tolerance)


@pytest.mark.parametrize(
    ("family", "provider", "options"),
    [
        ("llama", "cpu", ()),
        ("llama", "cuda", ("int4_is_symmetric=false", "int4_block_size=16")),
        ("qwen3", "cuda", ()),
        ("gemma2", "cpu", ()),
        ("phi3", "cpu", ()),
    ],
)
def test_so_they_do_beside_4_bit_weights(device_backend, family, provider, options, root, tmp_path):
    folder = built(family, "int4", provider, root, options)
    model, tolerance = round_like_the_file(torch_model(family), folder), 1e-4 if provider == "cpu" else 3e-3
    assert_same_gradients(device_backend, model, folder, tmp_path, tolerance, trains={"recompute": family == "llama"})


@pytest.mark.parametrize("precision", ["fp32", "int4", "bf16"])
def test_and_in_bfloat16(device_backend, precision, root, tmp_path):
    folder = built("llama", precision, "cuda" if precision == "bf16" else "cpu", root)
    model = round_like_the_file(torch_model("llama"), folder)
    assert_same_gradients(device_backend, model, folder, tmp_path, 1e-2, trains={"precision": "bfloat16"})


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_dora_on_some_of_a_packed_product(device_backend, precision, root, tmp_path):
    folder, options = built("qwen2", precision, "cpu", root), {"target_modules": ["k_proj", "v_proj", "up_proj"]}
    model = round_like_the_file(torch_model("qwen2"), folder)
    options |= {"use_dora": True, "use_rslora": True, "rank_pattern": {"v_proj": 2}}
    assert_same_gradients(device_backend, model, folder, tmp_path, 1e-4, **options)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_optimums_exports(device_backend, family, root, tmp_path):
    trainer = assert_same_gradients(device_backend, torch_model(family), exported(family, root), tmp_path, 1e-4)
    assert trainer._stepper.description.packing == {"llama": "packed", "t5": "rows"}[family]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "phi2"])
def test_all_weights_train_as_in_pytorch(device_backend, family, root):
    is_half = family == "qwen3"  # whose file for CUDA has its norms in the attention node
    model, folder = torch_model(family), built(family, *(("fp16", "cuda") if is_half else ("fp32", "cpu")), root)
    trainer = ort_ops.Trainer(folder, device_backend, loss="next_token", optimizer=optim.SGD(0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := torch_loss(model)).backward()
        optimizer.step()
        assert float(trainer.step(BATCH)) == pytest.approx(loss.item(), rel=1e-3 if is_half else 1e-4)


@pytest.mark.parametrize(
    ("family", "dora"), [("llama", False), ("llama", True), ("phi2", False), ("phi3", True), ("t5", False)]
)
def test_peft_reads_the_adapters(family, dora, root, tmp_path):
    folder = exported(family, root) if family == "t5" else built(family, "fp32", "cpu", root)
    trainer = ort_ops.Trainer(
        folder, "cpu", loss="next_token", lora=ort_ops.LoRA(alpha=16, dora=dora, dropout=0.1), lr=0.01
    )
    first = trainer.evaluate(BATCH)["loss"]
    trainer.fit(BATCH, 3, progress=False)
    trainer.export_adapter(tmp_path / "peft", format="peft")
    loss = torch_loss(peft.PeftModel.from_pretrained(torch_model(family), tmp_path / "peft")).item()
    assert trainer.evaluate(BATCH)["loss"] == pytest.approx(loss, rel=1e-4)
    assert loss < first - 0.3


def test_adapters_for_another_model_are_refused(root, tmp_path):
    with_adapters(torch_model("qwen3"), tmp_path / "other")
    with pytest.raises(ort_ops.Error, match="Is it for another size of model"):
        ort_ops.Trainer(
            built("llama", "fp32", "cpu", root), loss="next_token", lora=ort_ops.LoRA.from_peft(tmp_path / "other")
        )
    with_adapters(torch_model("llama"), tmp_path / "more", modules_to_save=["norm"])
    with pytest.raises(ort_ops.Error, match="is no part of a plain LoRA or DoRA"):
        ort_ops.LoRA.from_peft(tmp_path / "more")
    with pytest.raises(ort_ops.Error, match=r"adapter_config\.json"):
        ort_ops.LoRA.from_peft(tmp_path)


@pytest.mark.parametrize("keeps_metadata", [True, False])
def test_layers_are_found_after_onnx_runtimes_quantiser(keeps_metadata, tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            whole = torch_model("llama")
            self.model, self.lm_head = whole.model, whole.lm_head

        def forward(self, input_ids):
            return self.lm_head(self.model(input_ids, use_cache=False).last_hidden_state)

    proto = torch.onnx.export(
        Logits().eval(), (torch.tensor(TOKENS),), output_names=["logits"], verbose=False
    ).model_proto
    if not keeps_metadata:
        for each in (*proto.graph.node, *proto.graph.initializer, *proto.graph.value_info):
            each.ClearField("metadata_props")
    quantiser = MatMulNBitsQuantizer(proto, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantiser.process()
    quantised = quantiser.model.model
    trainer = ort_ops.Trainer(quantised, "cpu", loss="next_token", lora=["*q_proj*", "*1.mlp.down_proj"])
    expected = ["layers.0.self_attn.q_proj", "layers.1.self_attn.q_proj", "layers.1.mlp.down_proj"]
    assert [each.module.removeprefix("model.") for each in trainer._run.adapters] == expected
    assert float(trainer.step(BATCH)) == pytest.approx(torch_loss(torch_model("llama")).item(), rel=0.03)
    with_adapters(torch_model("llama"), tmp_path / "peft")
    assert (
        len(ort_ops.Trainer(quantised, loss="next_token", lora=ort_ops.LoRA.from_peft(tmp_path / "peft")).weights())
        == 28
    )
