"""Sentence encoders, and rows of uneven length for any model that takes a mask."""

import numpy as np
import pytest

import ort_ops
from ort_ops.cli import main
from tests.language.test_text import write
from tests.language.tokenizer import VOCABULARY, write_tokenizer
from tests.support import RANDOM

TABLE = np.random.default_rng(0).normal(size=(VOCABULARY, 6)).astype(np.float32)


def encoder():
    g = ort_ops.Builder()
    tokens, mask = (g.input(name, "int64", ["batch", "length"]) for name in ("input_ids", "attention_mask"))
    vectors = g.weight("table", TABLE)[tokens]
    return g.model(last_hidden_state=vectors + (vectors * mask.astype(vectors)[..., None]).sum(1, keepdims=True))


def contrastive_loss(groups, table=TABLE):
    vectors = np.array([[table[text].mean(0) + table[text].sum(0) for text in group] for group in groups])
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
    logits = 20 * vectors[:, 0] @ np.concatenate(vectors[:, 1:].transpose(1, 0, 2)).T
    return (np.logaddexp.reduce(logits, 1) - np.diagonal(logits)).mean()


@pytest.mark.parametrize("size", [2, 3])
def test_the_contrastive_loss_and_its_gradient(device_backend, size):
    groups = [[RANDOM.integers(3, 30, RANDOM.integers(1, 5)).tolist() for _ in range(size)] for _ in range(4)]
    trainer = ort_ops.Trainer(encoder(), device_backend, loss="contrastive", optimizer=ort_ops.optim.SGD(1.0))
    assert float(trainer.step({"input_ids": groups})) == pytest.approx(contrastive_loss(groups), rel=1e-4)
    direction = RANDOM.normal(size=TABLE.shape) * 1e-6
    slope = (contrastive_loss(groups, TABLE + direction) - contrastive_loss(groups, TABLE - direction)) / 2
    assert ((TABLE - trainer.weights()["table"]) * direction).sum() == pytest.approx(slope, rel=1e-2)


def test_pairs_stay_together_when_shuffled(device_backend):
    pairs = np.arange(3, 27).reshape(12, 2, 1)
    trainer, data = (
        ort_ops.Trainer(encoder(), device_backend, loss="contrastive", lr=0.1),
        {"input_ids": pairs, "attention_mask": np.ones_like(pairs)},
    )
    assert trainer.evaluate(data, metrics="accuracy")["accuracy"] < 0.5
    trainer.fit(data, 40, 6, progress=False)
    assert trainer.evaluate(data, metrics="accuracy")["accuracy"] == 1
    assert trainer.predict({"input_ids": [[3], [4, 5]]})["last_hidden_state"].shape == (2, 2, 6)
    with pytest.raises(ort_ops.Error, match=r"must be \[examples, texts, length\]"):
        trainer.fit({name: array[:, 0] for name, array in data.items()})


def test_the_command_takes_pairs_of_texts(tmp_path, capsys):
    (folder := tmp_path / "base").mkdir()
    (folder / "model.onnx").write_bytes(encoder().SerializeToString())
    write_tokenizer(folder)
    data = write(
        tmp_path / "pairs.jsonl", [{"anchor": a * 2, "positive": b, "negative": "z"} for a, b in ("ab", "cd", "ef")]
    )
    options = "--loss contrastive --pooling max --epochs 30 --lr 0.1 --metrics accuracy".split()
    assert main(["train", str(folder), str(data), *options, "-o", str(tmp_path / "tuned")]) == 0
    assert "accuracy 1" in capsys.readouterr().err.splitlines()[-1]
    assert (tmp_path / "tuned/tokenizer.json").exists()


@pytest.mark.parametrize("gap", [None, -100, "-100"])
def test_uneven_rows_are_padded_and_text_labels_may_have_gaps(gap):
    rows = {"input_ids": [[5, 6, 7], [8], [9, 4]], "target": [["per", gap, "loc"], ["o"], [gap, "per"]]}
    by_hand = {"input_ids": [[5, 6, 7], [8, 0, 0], [9, 4, 0]], "attention_mask": [[1, 1, 1], [1, 0, 0], [1, 1, 0]]}
    by_hand["target"] = [[2, -100, 0], [1, -100, -100], [-100, 2, -100]]
    first, second = (ort_ops.Trainer(encoder(), "cpu", loss=ort_ops.losses.CrossEntropy(axis=-1)) for _ in range(2))
    losses = [each.fit(data, 2, 2, progress=False).step_losses for each, data in ((first, rows), (second, by_hand))]
    assert first.labels == ["loc", "o", "per"]
    assert list(losses[0]) == pytest.approx(list(losses[1]))
    with pytest.raises(ort_ops.Error, match="differ in length"):
        first.step({"input_ids": [[5, 6], [8]], "target": [[1], [1, 2]]})
