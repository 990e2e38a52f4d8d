"""What a language model's step and its data may look like. The answer is ONNX Runtime's, one text at a time."""

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.data import packing
from tests.language import tiny
from tests.support import RANDOM, run

TEXTS = [RANDOM.integers(3, 259, length).tolist() for length in (9, 2, 14, 5)]
LABELS = [[-100] * (len(text) // 2) + text[len(text) // 2 :] for text in TEXTS]


def padded(rows, fill, side):
    gaps = [[fill] * (16 - len(row)) for row in rows]
    return np.array([gap + row if side == "left" else row + gap for row, gap in zip(rows, gaps, strict=True)])


def batch(side):
    mask = padded([[1] * len(text) for text in TEXTS], 0, side)
    return {"input_ids": padded(TEXTS, 7, side), "attention_mask": mask, "target": padded(LABELS, 9, side)}


def new(folder, backend="cpu", **options):
    return ort_ops.Trainer(folder, backend, **{"loss": "next_token", "lora": "*", **options})


@pytest.mark.parametrize("form", ["left", "right", "lists", "tuple"])
def test_padding_changes_nothing(backend, folder, form):
    given = {"lists": {"input_ids": TEXTS, "target": LABELS}, "tuple": (TEXTS, LABELS)}.get(form) or batch(form)
    trainer, expected = new(folder, backend), tiny.loss(folder / "model.onnx", TEXTS, LABELS)
    scores = trainer.evaluate(given, 3, metrics="perplexity")
    assert scores == pytest.approx({"loss": expected, "perplexity": np.exp(expected)}, rel=1e-4)
    assert float(trainer.step(given)) == pytest.approx(expected, rel=1e-5)
    assert float(trainer.step(given)) < expected


def test_the_target_defaults_to_the_tokens(device_backend, folder):
    given = {name: array for name, array in batch("left").items() if name != "target"}
    assert float(new(folder, device_backend).step(given)) == pytest.approx(tiny.loss(folder / "model.onnx", TEXTS))


def test_predictions_line_up_with_the_given_rows(device_backend, folder):
    trainer = new(folder, device_backend)
    found = trainer.predict(batch("left"))
    assert list(found) == ["logits"]
    for row, text in zip(found["logits"], TEXTS, strict=True):
        np.testing.assert_allclose(row[-len(text) :], tiny.logits(folder / "model.onnx", text), atol=1e-4)
    with pytest.raises(ort_ops.Error, match=r"attention_mask\[2\] is 1 after a gap"):
        trainer.predict({"input_ids": [[4, 5, 6]], "attention_mask": [[1, 0, 1]]})


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_step_file_takes_padded_rows(folder, side):
    step = ort_ops.training_model(folder, loss="next_token", lora="*")
    assert run(step, batch(side))["loss"] == pytest.approx(tiny.loss(folder / "model.onnx", TEXTS, LABELS))


def test_cross_entropy_takes_either_padding_and_warns_of_labels_that_were_not_shifted(folder):
    trainer, losses = new(folder / "model.onnx", loss="cross_entropy", lr=0), []
    for side in ("left", "right"):
        shifted = padded([[*text[1:], -100] for text in TEXTS], -100, side)
        losses.append(float(trainer.step(batch(side) | {"target": shifted})))
    assert losses == pytest.approx([tiny.loss(folder / "model.onnx", TEXTS)] * 2)
    with pytest.warns(UserWarning, match='loss="next_token"'):
        new(folder, loss="cross_entropy").step({"input_ids": TEXTS, "target": LABELS})


def test_a_program_that_trains_only_the_last_layers_still_feeds_the_caches(folder):
    trainer = ort_ops.Trainer(folder / "model.onnx", "cpu", loss="cross_entropy", trainable="scale")
    caches = {f"past_key_values.0.{part}": np.ones((1, 1, 2, 16)) for part in ("key", "value")}
    given = {"input_ids": [[5, 6]], "attention_mask": [[1, 1, 1, 1]], "target": [[8, 9]]}
    assert np.isfinite(float(trainer.step(given | caches)))
    with pytest.raises(ort_ops.Error, match="holds earlier tokens"):
        new(folder).step({"input_ids": [[5, 6]]} | caches)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"input_ids": [[5, 259]]}, "'input_ids' has 259 in row 0, but the model's tokens are from 0 to 258"),
        ({"input_ids": [[5, 6]], "target": [[5, -1]]}, "'target' has -1 in row 0"),
        ({"input_ids": [[5, 6]], "target": [[6]]}, "must have the shape of 'input_ids'"),
        ({"input_ids": [[5, 6]], "labels": [[5, 6]]}, "Call it 'target'"),
        ({"input_ids": [[5, 6]], "position_ids": [[0, 0]]}, "has 'position_ids'"),
        ({"input_ids": [5, 6]}, r"has shape \[2\], but needs \[batch, length\]"),
        ({"input_ids": [[5.5, 6]]}, "is 5.5"),
        ({"attention_mask": [[1]]}, "lacks 'input_ids'"),
        ({"input_ids": [[5] * 200]}, "has 200 tokens, but the model takes at most 128"),
    ],
)
def test_a_bad_batch_is_named_and_changes_nothing(device_backend, folder, given, message):
    trainer = new(folder, device_backend)
    with pytest.raises(ort_ops.Error, match=message):
        float(trainer.step(given))
    assert not any(array.any() for name, array in trainer.weights().items() if name.endswith("lora_B"))


def test_data_in_which_no_token_counts_is_an_error(folder):
    with pytest.raises(ort_ops.Error, match="No token of the data would count"):
        new(folder).fit({"input_ids": [[5, 6], [7]], "target": [[5, -100], [7]]})


@pytest.mark.parametrize("layout", ["joined", "packed", "rows"])
@pytest.mark.parametrize("rounds", [False, True])
def test_packing_keeps_each_counted_token_after_its_own_text(layout, rounds):
    for _ in range(30):
        texts = [RANDOM.integers(1, 999, length) for length in RANDOM.integers(0, 90, RANDOM.integers(1, 7))]
        labels = [np.where(RANDOM.random(len(text)) < 0.6, text, -100) for text in texts]
        feeds, owners = packing.pack(texts, labels, layout, (None, None), rounds)
        tokens, positions = feeds["input_ids"].ravel(), feeds["position_ids"].ravel()
        found = [
            (owner, tokens[place - positions[place] : place + 1].tolist(), label)
            for owner, place, label in zip(owners, feeds["scored_tokens"], feeds["target"], strict=False)
        ]
        pairs = enumerate(zip(texts, labels, strict=True))
        expected = [(i, x[:at].tolist(), y[at]) for i, (x, y) in pairs for at in range(1, len(x)) if y[at] != -100]
        assert found == expected
        assert (feeds["target"][len(owners) :] == -100).all()


def test_dpo_compares_with_the_base(device_backend, folder, tmp_path):
    trainer = new(folder, device_backend, loss=ort_ops.losses.DPO(beta=0.5), lr=0.01)
    pairs = {"input_ids": [TEXTS[:2], TEXTS[2:]], "target": [LABELS[:2], LABELS[2:]]}
    assert float(trainer.step(pairs)) == pytest.approx(np.log(2))
    trainer.fit(pairs, 3, 1, progress=False)
    trainer.export(tmp_path / "tuned")
    before, after = (
        np.array([tiny.surprises(each / "model.onnx", *pair).sum() for pair in zip(TEXTS, LABELS, strict=True)])
        for each in (folder, tmp_path / "tuned")
    )
    margins = 0.5 * ((before - after)[::2] - (before - after)[1::2])
    expected = {"loss": np.logaddexp(0, -margins).mean(), "accuracy": 1}
    assert trainer.evaluate(pairs, metrics="accuracy") == pytest.approx(expected, rel=2e-3)
    assert float(trainer.step(pairs)) == pytest.approx(expected["loss"], rel=2e-3)


@pytest.mark.parametrize("options", [{"lora": None}, {"trainable": "scale"}])
def test_dpo_needs_a_base_that_stays(folder, options):
    with pytest.raises(ort_ops.Error, match="Pass `lora`, and no `trainable`"):
        new(folder, loss="dpo", **options)


def test_an_error_that_every_layer_has_is_given_once():
    g = ort_ops.Builder()
    y = g.input("x", "float32", ["n", 3]) * g.weight("w", np.ones(3, np.float32))
    for layer in range(30):
        y = g.op("QuickGelu", y, domain="com.microsoft", window=7, name=f"/model/layers.{layer}/act")
    with pytest.raises(ort_ops.Error, match=r"(?s)through 30 nodes.*and 29 more alike") as caught:
        ort_ops.grad(g.model(y=y))
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no .onnx file"),
        ({"a.onnx": "", "b.onnx": ""}, "holds several models, 'a.onnx', 'b.onnx'"),
        ({"genai_config.json": "{"}, "genai_config.json is damaged"),
        ({"genai_config.json": '{"model": {"decoder": {"filename": "../base/model.onnx"}}}'}, "outside its folder"),
    ],
)
def test_a_folder_without_one_model_is_refused(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ort_ops.Error, match=message):
        new(tmp_path)


def test_a_model_without_tokens_is_refused():
    proto = tiny.model()
    text = onnx.printer.to_text(proto).replace("input_ids", "words")
    with pytest.raises(ort_ops.Error, match=r"has the input 'input_ids'.*'words'"):
        new(onnx.parser.parse_model(text))
