"""Checkpoints that refer to their base."""

import json
import shutil

import numpy as np
import pytest

import ort_ops
from tests.helpers import assert_same_bits, classification, network
from tests.language import tiny

TEXTS = ort_ops.TextData([{"text": "one"}, {"text": "three"}])


@pytest.fixture
def trainer(folder):
    trainer = ort_ops.Trainer(folder, "cpu", loss="next_token", lora=ort_ops.LoRA(dropout=0.2))
    trainer.fit(TEXTS, progress=False)
    return trainer


def model_bytes(checkpoint):
    return sum(path.stat().st_size for path in checkpoint.glob("*/model.onnx*"))


def test_it_holds_no_frozen_weight_and_goes_on_exactly(trainer, folder, tmp_path):
    trainer.save(tmp_path / "run")
    assert model_bytes(tmp_path / "run") < (folder / "model.onnx.data").stat().st_size / 3
    loaded = ort_ops.Trainer.load(tmp_path / "run", "cpu")
    for each, name in ((trainer, "first"), (loaded, "second")):
        each.fit(TEXTS, 2, 1, progress=False)
        each.export(tmp_path / name)
    assert_same_bits(loaded.state(), trainer.state())
    for name in ("model.onnx.data", "tokenizer.json"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
    loaded.save(tmp_path / "again")
    assert model_bytes(tmp_path / "again") < 1.1 * model_bytes(tmp_path / "run")


def test_a_base_that_has_changed_or_moved_is_noticed(trainer, folder, tmp_path):
    trainer.save(tmp_path / "run")
    copy = shutil.copytree(folder, tmp_path / "copy")
    with (folder / "model.onnx.data").open("r+b") as data:
        data.write(b"\1")
    with pytest.raises(ort_ops.Error, match="has changed since the checkpoint was saved"):
        ort_ops.Trainer.load(tmp_path / "run")
    shutil.rmtree(folder)
    with pytest.raises(ort_ops.Error, match=r"is missing from .*Pass a copy"):
        ort_ops.Trainer.load(tmp_path / "run")
    assert ort_ops.Trainer.load(tmp_path / "run", base=copy).steps == 1


def test_it_may_move_together_with_its_base(trainer, folder, tmp_path):
    trainer.save(tmp_path / "run")
    (moved := tmp_path / "moved").mkdir()
    for each in (folder, tmp_path / "run"):
        each.rename(moved / each.name)
    assert ort_ops.Trainer.load(moved / "run").steps == 1


@pytest.mark.parametrize("why", ["asked", "overwritten"])
def test_a_copy_needs_no_base(trainer, folder, tmp_path, why):
    trainer.save(tmp_path / "run")
    expected = trainer.evaluate(TEXTS)
    if why == "overwritten":
        trainer.export(folder, overwrite=True)
    trainer.save(tmp_path / "run", copy_base=True if why == "asked" else None)
    shutil.rmtree(folder)
    assert ort_ops.Trainer.load(tmp_path / "run", "cpu").evaluate(TEXTS) == expected


def test_other_models_refer_only_when_asked(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(network().SerializeToString())
    trainer, data = ort_ops.Trainer(path, "cpu", loss="cross_entropy", lora="*"), classification(8)
    trainer.step(data)
    for copy_base, version in ((None, 1), (False, 2)):
        trainer.save(tmp_path / "run", copy_base=copy_base)
        assert json.loads((tmp_path / "run/checkpoint.json").read_text())["format_version"] == version
        assert ort_ops.Trainer.load(tmp_path / "run", "cpu").evaluate(data) == trainer.evaluate(data)
    with pytest.raises(ort_ops.Error, match="did not come from files"):
        ort_ops.Trainer(tiny.model(), loss="next_token", lora="*").save(tmp_path / "other", copy_base=False)


def test_a_manifest_cannot_send_an_export_outside_its_folder(trainer, tmp_path):
    trainer.save(tmp_path / "run")
    manifest = json.loads((path := tmp_path / "run/checkpoint.json").read_text())
    manifest["folder"]["models"] = ["../model.onnx"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(ort_ops.Error, match="outside the model's folder"):
        ort_ops.Trainer.load(tmp_path / "run")


def test_a_second_round_adapts_the_layers_and_not_the_old_adapters(trainer, tmp_path):
    trainer.export(tmp_path / "first", merge=False)
    second = ort_ops.Trainer(tmp_path / "first", "cpu", loss="next_token", lora="*", lr=0.01)
    assert [each.shape for each in second.weights().values()] == [each.shape for each in trainer.weights().values()]
    assert second.evaluate(TEXTS) == pytest.approx(trainer.evaluate(TEXTS))
    second.fit(TEXTS, 2, progress=False)
    for merge in (False, True):
        second.export(tmp_path / "second", merge=merge)
        served = tiny.logits(tmp_path / "second/model.onnx", [5, 6, 7])
        np.testing.assert_allclose(served, second.predict({"input_ids": [[5, 6, 7]]})["logits"][0], atol=1e-4)
