"""The named metrics, against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics

import ort_ops
from tests.helpers import normal, trainer


def measured(scores, target, loss, names, ending="Identity"):
    g = ort_ops.Builder()
    y = g.input("x", "float32", ["n", *scores.shape[1:]]) * g.weight("w", np.ones(scores.shape[1:], np.float32))
    found = trainer(g.model(y=g.op(ending, y)), loss=loss).evaluate((scores, target), 7, metrics=names)
    return {name: found[name] for name in names}


@pytest.mark.parametrize("ending", ["Identity", "Softmax"])
def test_classes(ending):
    scores = normal(90, 6)
    target = (scores + normal(90, 6, seed=1)).argmax(1)
    shares, chosen = np.exp(scores) / np.exp(scores).sum(1, keepdims=True), scores.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(target, chosen),
        "top2": metrics.top_k_accuracy_score(target, scores, k=2),
        "f1": metrics.f1_score(target, chosen, average="macro"),
        "iou": metrics.jaccard_score(target, chosen, average="macro"),
        "auc": metrics.roc_auc_score(target, shares, multi_class="ovr"),
    }
    ignored = np.concatenate([scores, scores[:9]]), np.concatenate([target, [-100] * 9])
    assert measured(*ignored, "cross_entropy", list(expected), ending) == pytest.approx(expected)


@pytest.mark.parametrize("ending", ["Identity", "Sigmoid"])
def test_yes_or_no_with_ties(ending):
    scores = np.round(normal(90, 1) * 2) + 0.5
    target = np.float32(scores + normal(90, 1, seed=1) * 2 > 1)
    expected = {
        "f1": metrics.f1_score(target, scores > 0),
        "iou": metrics.jaccard_score(target, scores > 0),
        "auc": metrics.roc_auc_score(target, scores),
    }
    assert measured(scores, target, "binary_cross_entropy", list(expected), ending) == pytest.approx(expected)


def test_sequences_are_decoded_and_their_edits_counted():
    paths = np.array([[1, 1, 0, 1, 2, 2], [0, 3, 0, 0, 0, 0], [2, 1, 3, 0, 0, 0], [0, 0, 0, 0, 0, 0]])
    target = np.array([[1, 1, 2], [1, 3, 2], [1, 2, -100], [3, -100, -100]])  # 0, 2, 2 and 1 edits away
    found = measured(np.eye(4, dtype=np.float32)[paths] * 5, target, "ctc", ["cer", "accuracy"])
    assert found == pytest.approx({"cer": 5 / 9, "accuracy": 1 / 4})
