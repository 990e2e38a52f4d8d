"""Each kind of export generates what it was taught, in the runtime that it was made for."""

import json
import shutil

import numpy as np
import onnx
import pytest

import ort_ops
from models.language.serving import generate
from tests.language.families import built, exported, run_with_optimum

pytest.importorskip("torch")
PROMPT, ANSWER = [1, 40, 41, 42], [77, 9, 130, 9, 200]


def taught(folder, has_encoder=False, **options):
    trainer = ort_ops.Trainer(folder, "cpu", **{"loss": "next_token", "lora": "*", "lr": 0.01, **options})
    batch = ([PROMPT], [ANSWER]) if has_encoder else ([PROMPT + ANSWER], [[-100] * len(PROMPT) + ANSWER])
    trainer.fit(dict(zip(("input_ids", "target"), batch, strict=True)), 60, progress=False)
    return trainer


def ports(path):
    graph = onnx.load(path, load_external_data=False).graph
    return list(graph.input), list(graph.output)


def op_types(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


@pytest.mark.parametrize(
    ("family", "precision", "lora"),
    [
        ("llama", "fp32", "*"),
        ("llama", "fp32", None),
        ("llama", "int4", "*"),
        ("qwen2", "fp32", ort_ops.LoRA(dora=True, dropout=0.05)),
        ("qwen2", "int4", ort_ops.LoRA(dora=True, dropout=0.05)),
        ("phi3", "int4", ["*q_proj*", "*v_proj*", "*mlp*"]),
    ],
    ids=["merged", "all weights", "beside", "merged DoRA", "DoRA beside", "a part"],
)
def test_onnxruntime_genai_generates_the_answer(family, precision, lora, root, tmp_path):
    folder, tuned = built(family, precision, "cpu", root), tmp_path / "tuned"
    trainer = taught(folder, lora=lora)
    trainer.export(tuned)
    assert generate(folder, PROMPT, len(ANSWER)) != ANSWER == generate(tuned, PROMPT, len(ANSWER))
    assert ports(tuned / "model.onnx") == ports(folder / "model.onnx")
    added = set(op_types(tuned / "model.onnx")) - set(op_types(folder / "model.onnx"))
    assert added <= {"MatMul", "Add"}
    assert precision == "int4" or op_types(tuned / "model.onnx") == op_types(folder / "model.onnx")
    again = ort_ops.Trainer(tuned, "cpu", loss="next_token", lora="*")
    text = {"input_ids": [PROMPT + ANSWER[::-1]]}
    assert again.evaluate(text) == pytest.approx(trainer.evaluate(text), rel=1e-4)


@pytest.mark.parametrize(("precision", "dora"), [("fp32", False), ("int4", True)])
def test_an_adapter_is_switched_at_run_time(precision, dora, root, tmp_path):
    folder, adapter = built("llama", precision, "cpu", root), tmp_path / "task.onnx_adapter"
    base = taught(folder, lora=ort_ops.LoRA(dora=dora)).export_adapter(adapter)
    assert base == tmp_path / "task.base"
    assert generate(base, PROMPT, 5) == generate(folder, PROMPT, 5)
    assert generate(base, PROMPT, 5, adapter) == ANSWER
    other = taught(folder, lora=ort_ops.LoRA(rank=5, dora=dora))
    assert other.export_adapter(tmp_path / "other.onnx_adapter", base=False) is None
    assert generate(base, PROMPT, 5, tmp_path / "other.onnx_adapter") == ANSWER


@pytest.mark.filterwarnings("ignore:.*untied them")
@pytest.mark.parametrize(("family", "lora", "merge"), [("llama", "*", None), ("t5", "*", False), ("t5", None, None)])
def test_optimum_generates_the_answer(family, lora, merge, root, tmp_path):
    folder = exported(family, root)
    taught(folder, family == "t5", lora=lora).save(tmp_path / "run")
    ort_ops.Trainer.load(tmp_path / "run", "cpu").export(tuned := tmp_path / "tuned", merge=merge)
    printed = run_with_optimum("optimum_tool.py", "generate", tuned, json.dumps(PROMPT), str(len(ANSWER)))
    assert json.loads(printed.splitlines()[-1]) == [ANSWER] * (1 + (family == "t5"))
    for path in folder.glob("*.onnx"):
        assert ports(tuned / path.name) == ports(path)


def test_a_merged_decoder_alone_learns_from_text(root, tmp_path):
    folder = shutil.copytree(
        exported("t5", root), tmp_path / "base", ignore=shutil.ignore_patterns("*_past_*", "decoder_model.onnx")
    )
    trainer, text = (
        ort_ops.Trainer(folder, "cpu", loss="next_token", lora="*", lr=0.01),
        ort_ops.TextData([{"prompt": "abc", "completion": "no"}]),
    )
    trainer.fit(text, 30, progress=False)
    assert ort_ops.callbacks.Sample("abc")._answer(trainer, trainer._run) == "no"
    with pytest.raises(ort_ops.Error, match="Export it to a folder"):
        trainer.export(tmp_path / "tuned.onnx")
    trainer.export(tmp_path / "tuned")
    merged = ort_ops.Trainer(tmp_path / "tuned", "cpu", loss="next_token", lora="*")
    np.testing.assert_allclose(merged.evaluate(text)["loss"], trainer.evaluate(text)["loss"], rtol=1e-3)
    sizes = [(each / "decoder_model_merged.onnx").stat().st_size for each in (folder, tmp_path / "tuned")]
    assert sizes[1] < 1.05 * sizes[0]
