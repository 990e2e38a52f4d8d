"""Trainer on ragged inputs and targets."""

import json
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ort_ops
from ort_ops import Ragged, ops
from ort_ops.cli import main
from ort_ops.data import parquet, spool
from tests.helpers import assert_same_bits, load, normal, plain_session, trainer
from tests.memory import growth
from tests.ragged.test_data import refused

TABLE, HEAD = normal(9, 4), normal(4, 3, seed=1)
RANDOM = np.random.RandomState(0)
WORDS = [RANDOM.randint(9, size=length).tolist() for length in RANDOM.randint(5, size=21)]
TAGS = [[word % 3 for word in words] for words in WORDS]
TAGGED = {"words": WORDS, "target": TAGS}
DOCUMENTS = [WORDS[start:end] for start, end in [(0, 3), (3, 3), (3, 4), (4, 9), (9, 11), (11, 21)]]


def tagger(width=4):
    """Scores for each word, from the word and the mean of its sentence."""
    g = ort_ops.Builder()
    x = g.weight("table", np.resize(TABLE, (9, width)))[g.input("words", "int64", ["tokens"], levels=1)]
    mixed = x + ops.sequence_expand(ops.sequence_pool(x, mode="mean"), x)
    return g.model(scores=mixed @ g.weight("head", np.resize(HEAD, (width, 3))))


def reader(pools):
    """Scores for each sentence of a document, or with two pools for the document."""
    g = ort_ops.Builder()
    x = g.weight("table", TABLE)[g.input("words", "int64", ["tokens"], levels=2)]
    for _ in range(pools):
        x = ops.sequence_pool(x)
    return g.model(scores=x @ g.weight("head", HEAD))


def tagger_scores(words):
    return (TABLE[words] + TABLE[words].mean(0)) @ HEAD if words else np.zeros((0, 3))


def surprises(scores, labels):
    return np.log(np.exp(scores).sum(1)) - scores[np.arange(len(labels)), labels]


def fitted(data, model=None, **options):
    one = trainer(model or tagger(), "cpu", loss="cross_entropy", lr=0.1, **options)
    one.fit(data, 2, 4, validation=0.2, progress=False)
    return one


@pytest.fixture(scope="module")
def expected():
    return fitted(TAGGED).weights()


def test_the_loss_and_metrics_do_not_depend_on_the_batches(backend):
    one = trainer(tagger(), backend, loss="cross_entropy")
    scores, labels = np.concatenate([tagger_scores(words) for words in WORDS]), np.concatenate(TAGS).astype(int)

    def whole_sentences(output, target):
        return np.mean([(own.argmax(1) == tags).all() for own, tags in zip(output, target, strict=True)])

    truth = {
        "loss": surprises(scores, labels).mean(),
        "accuracy": (scores.argmax(1) == labels).mean(),
        "whole_sentences": whole_sentences(map(tagger_scores, WORDS), TAGS),
    }
    for size in (1, 8):
        assert one.evaluate(TAGGED, size, metrics=["accuracy", whole_sentences]) == pytest.approx(truth, rel=1e-5)
    assert float(one.step(TAGGED)) == pytest.approx(truth["loss"], rel=1e-5)


def test_fit_shuffles_whole_sequences_as_it_shuffles_rows():
    g = ort_ops.Builder()
    dense = g.model(scores=g.input("bag", "float32", ["n", 9]) @ g.weight("table", TABLE) @ g.weight("head", HEAD))
    counts = [np.bincount(np.array([w for words in each for w in words], int), minlength=9) for each in DOCUMENTS]
    labels = np.arange(6) % 3
    ours, theirs = fitted((DOCUMENTS, labels), reader(2)), fitted((np.array(counts), labels), dense)
    np.testing.assert_allclose(ours.history.step_losses, theirs.history.step_losses, rtol=1e-4)
    for column in ("loss", "val_loss"):
        np.testing.assert_allclose(ours.history[column], theirs.history[column], rtol=1e-4)


def flat(data):
    return {key: array for name, lists in data.items() for key, array in Ragged.from_lists(lists).to_dict(name).items()}


def npz(folder):
    np.savez(folder / "data.npz", **flat({"words": WORDS, "tags": TAGS, "notes": [[1]]}))
    return ort_ops.DataFile(folder / "data.npz", target="tags", ignore="notes")


def parquet_file(folder, data=None):
    text = [["abc"[tag] for tag in tags] for tags in TAGS]
    pq.write_table(pa.table(data or {"target": text, "tokens": WORDS}), folder / "data.parquet", row_group_size=5)
    return folder / "data.parquet"


FORMS = {
    "ragged": lambda _: [Ragged.from_lists(WORDS), Ragged.from_lists(TAGS)],
    "arrays": lambda _: ([np.array(each, np.int32) for each in WORDS], np.array(TAGS, object)),
    "tensors": lambda _: flat(TAGGED),
    "flat target": lambda _: (WORDS, Ragged.from_lists(TAGS).values),
    "text": lambda _: (WORDS, [["abc"[tag] for tag in tags] for tags in TAGS]),
    "arrow": lambda _: (pa.array([[5], *WORDS])[1:], pa.chunked_array([TAGS[:7], TAGS[7:]])),
    "table": lambda _: pa.table(TAGGED),
    "npz": npz,
    "parquet": parquet_file,
}


def test_every_form_of_the_data_gives_the_same_bits(expected, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "LARGEST_IN_MEMORY", 64)
    monkeypatch.setattr(parquet, "_MOST_ROWS", 1)  # so that some chunks hold only an empty list
    one = fitted(parquet_file(tmp_path))
    assert_same_bits(one.weights(), expected)
    found = {name: one.evaluate(form(tmp_path), 4, metrics="accuracy") for name, form in FORMS.items()}
    assert found == dict.fromkeys(FORMS, one.evaluate(TAGGED, 4, metrics="accuracy"))


def test_an_interrupted_fit_resumes_to_the_same_bits_and_exports_the_same_names(expected, tmp_path):
    def interrupt(output, target):
        raise KeyboardInterrupt

    first = trainer(tagger(), "cpu", loss="cross_entropy", lr=0.1)
    with pytest.raises(KeyboardInterrupt):
        first.fit(TAGGED, 2, 4, validation=0.2, metrics=interrupt, checkpoint=tmp_path, progress=False)
    second = load(tmp_path, "cpu")
    assert 0 < second.steps < 10
    second.fit(TAGGED, 2, 4, validation=0.2, progress=False)
    assert_same_bits(second.weights(), expected)
    session = plain_session(second.export())
    assert [each.name for each in session.get_inputs()] == ["words", "words.offsets.0"]
    assert [each.name for each in session.get_outputs()] == ["scores", "scores.offsets.0"]


def test_a_target_for_each_inner_sequence():
    labels = [[len(words) % 3 for words in each] for each in DOCUMENTS]
    scores = np.array([TABLE[words].sum(0) @ HEAD for words in WORDS])
    found = trainer(reader(1), loss="cross_entropy").evaluate((DOCUMENTS, labels), 4)["loss"]
    assert found == pytest.approx(surprises(scores, [len(words) % 3 for words in WORDS]).mean(), rel=1e-5)


def test_plain_inputs_with_a_ragged_inputs_rows_are_split_like_it(tmp_path):
    g = ort_ops.Builder()
    scale, x = g.input("scale", "float32", ["rows", 1]), g.input("x", "float32", ["rows", 2], levels=1)
    one = trainer(g.model(y=x * scale @ g.weight("w", [[1.0], [2.0]])), loss=ort_ops.losses.MSE(sample_weight=True))
    data = {
        "x": [[[1, 1], [2, 0]], [], [[0, 3]]],
        "scale": [[[1], [2]], [], [[3]]],
        "target": [[0, 0], [], [0]],
        "sample_weight": [[1, 0], [], [3]],
    }
    for form in (data, {**data, "sample_weight": np.array([1, 0, 3])}, parquet_file(tmp_path, data)):
        assert one.evaluate(form, 2)["loss"] == pytest.approx((3**2 + 3 * 18**2) / 4)
    with refused("Sequence 0 has length 1 in 'scale', but 2 in 'x'"):
        one.step({**data, "scale": [[[1]], [[2]], [[3]]]})
    with refused("'scale' has 2 rows, but needs one for each of 'x', 3."):
        one.fit({**data, "scale": np.ones((2, 1))})
    assert float(one.step({name: [[]] for name in data})) == 0 and one.steps == 0


def test_a_custom_loss_can_build_ragged_values():
    def longest_of_each(scores):
        return ops.sequence_pool(Ragged(scores, scores.builder.inputs["words.offsets.0"]) ** 2, mode="max")

    loss = ort_ops.losses.Custom(longest_of_each, target=None)
    truth = np.mean([(tagger_scores(words) ** 2).max(0, initial=0) for words in WORDS])
    assert float(trainer(tagger(), loss=loss).step({"words": WORDS})) == pytest.approx(truth, rel=1e-5)


@pytest.mark.parametrize("resize", ["neither", "repeat", "pad"])
def test_batches_of_equal_shapes_may_be_split_differently(resize, device_backend):
    """A GPU replays the step for a shape that it has seen, which is wrong where sizes depend on the offsets."""
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["rows"], levels=1) * g.weight("w", [1.0])
    results, formula = {
        "neither": (ops.sequence_pool(x) ** 2, lambda lengths: (lengths**2).mean()),
        "repeat": (ops.sequence_pool(ops.sequence_repeat(x, x.lengths[0])), lambda lengths: (lengths**2).sum() / 9),
        "pad": (x.to_padded()[0], lambda lengths: 3 / lengths.max()),
    }[resize]
    one = trainer(g.model(y=results), device_backend, loss=None, optimizer="sgd", lr=0.0)
    for lengths in np.random.RandomState(0).multinomial(9, [0.2, 0.3, 0.5], 10):
        assert float(one.step([Ragged.from_lengths(np.ones(9), lengths)])) == pytest.approx(formula(lengths))


def test_a_target_split_otherwise_is_refused(backend):
    one = trainer(tagger(), backend, loss="cross_entropy")
    with refused("'target' is split unlike 'scores': target.offsets.0[1] is 1, not 2."):
        float(one.step(([[1, 2], [3]], [[0], [1, 2]])))
    with refused("'target.offsets.0' does not fit the sequences of 'scores'"):
        float(one.step(([[1, 2], [3]], [[0], [1], [2]])))
    assert one.steps == 0


def test_mistakes_in_the_data_are_named(tmp_path):
    one = trainer(reader(2), loss="cross_entropy")
    good = flat({"words": [[[1], [2, 3]]]})
    (tmp_path / "data.csv").write_text("words,target\n1,0\n")
    mistakes = {
        "'words.offsets.0': Offsets[1] is 3, but the last offset must equal the number of sequences in the next": (
            good | {"words.offsets.0": [0, 3]}
        ),
        "'words.offsets.0': Offsets[0] is 2, but offsets must start at 0. Are these lengths?": (
            good | {"words.offsets.0": [2]}
        ),
        "The model takes 2 levels of offsets for 'words'": good | {"words.offsets.2": [0, 3]},
        "but lacks some": {"words": [1], "words.offsets.0": [0, 1]},
        "the data has only its rows": {"words": np.array([1])},
        "It has 1 levels of offsets, but the model takes 2": {"words": Ragged([1], [0, 1])},
        "'words': The entry [0][0] is 1, but must be a sequence": {"words": [[1]]},
        "'words': The Arrow array has a null in entry 0": {"words": pa.array([[[1], None]])},
        "words[0] is 1.5": {"words": [[[1.5]]]},
        "'words' has 2, 'target' has 1": {"words": [[[1]], [[2]]]},
    }
    for message, data in mistakes.items():
        with refused(message):
            one.fit(data | {"target": [0]})
    for message, words in {"lists 2 deep": [[1]] * 2, "no value in column 'words' at row 1": [[], [[None]]]}.items():
        with refused(message):
            one.fit(parquet_file(tmp_path, {"words": words, "target": [0, 0]}))
    with refused("cannot feed a ragged input. Use Parquet"):
        one.fit(tmp_path / "data.csv")


def test_a_step_file_reports_an_outer_level_that_no_operator_reads():
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["rows"], levels=2)
    step = ort_ops.training_model(g.model(y=ops.sequence_pool(x * g.weight("w", [2.0])).sum()), loss=None)
    session, feeds = plain_session(step), Ragged(np.ones(3, np.float32), [[0, 2], [0, 1, 3]]).to_dict("x")
    assert not session.run(["status"], feeds)[0].any()
    (code, index, found, other), after = session.run(["status", "next/weight/w"], feeds | {"x.offsets.0": [0, 3]})
    messages = json.loads({entry.key: entry.value for entry in step.metadata_props}["ort_ops.step"])["messages"]
    assert messages[int(code) - 1].format(index=int(index), found=found, other=other) == (
        "'x.offsets.0': Offsets[1] is 3, but the last offset must equal the number of sequences in the next level, 2."
    )
    assert after.tolist() == [2]
    assert session.run(["next/state/step"], Ragged(np.ones(0, np.float32), [[0], [0]]).to_dict("x")) == [0]


def test_the_command_line_checks_and_trains_a_ragged_model(tmp_path, capsys):
    onnx.save(tagger(), model := str(tmp_path / "m.onnx"))
    assert main(["check", model]) == 0
    assert "gradients: agree" in capsys.readouterr().out
    options = ["--loss", "cross_entropy", "--threads", "1", "-o", str(tmp_path / "out.onnx")]
    assert main(["train", model, str(parquet_file(tmp_path)), "--batch-size", "7", *options]) == 0
    assert 'Classes, numbered from 0: ["a", "b", "c"]' in capsys.readouterr().out


def train_on_ever_changing_row_counts(mark, backend):
    one, random = trainer(tagger(256), backend, loss="cross_entropy", lr=1e-4), np.random.RandomState(0)
    opened, open_session = [], ort.InferenceSession.__init__

    def counted(*arguments, **keywords):
        opened.append(one.steps)
        open_session(*arguments, **keywords)

    counts = random.permutation(np.arange(100, 600))
    # The warm-up fills what is remembered: the sizes for 512 shapes, and in cuBLASLt 8192 products.
    warm_up = [*range(4000 if backend == "cuda" else 1050, 599, -1), *counts[:100]]
    with mock.patch.object(ort.InferenceSession, "__init__", counted):
        for row_counts in (warm_up, *np.split(counts[100:], 5)):
            for rows in row_counts:
                bounds = [0, *np.sort(random.randint(rows, size=rows % 31)), rows]
                words = Ragged(random.randint(9, size=rows), bounds)
                float(one.step((words, words.values % 3)))
            mark()
    assert one.steps == len(warm_up) + 400 and len(opened) <= 2, opened


def test_ever_changing_row_counts_cause_no_rebuild_and_no_growth(device_backend):
    # Keeping even the batches would take 450 kB in each interval. ONNX Runtime's arena may grow in one or two.
    assert np.median(growth(train_on_ever_changing_row_counts, device_backend)) < 2**17
