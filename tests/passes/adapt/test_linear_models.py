"""What skl2onnx writes."""

import numpy as np
import pytest

from ort_ops import losses
from tests.helpers import load, normal, plain_session, trainer

pytestmark = pytest.mark.filterwarnings("ignore:The y_prob values")  # they are float32
skl2onnx = pytest.importorskip("skl2onnx")
from sklearn import linear_model, metrics, pipeline, preprocessing, svm  # noqa: E402

X = normal(240, 4) * np.float32([1, 50, 0.1, 3]) + np.float32([0, 200, 1, -4])
SCALED = (X - X.mean(0)) / X.std(0)
SCORES = SCALED @ normal(4, 3, seed=1) + normal(240, 3, seed=2) / 2
NAMES = np.array(["setosa", "acer", "pinus"])


def converted(estimator, target, **options):
    """It has seen few of the rows, so that there is something left to learn."""
    fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), estimator).fit(X[:12], target[:12])
    return fitted, skl2onnx.to_onnx(fitted, X[:1], options={id(estimator): options} if options else None)


def outline(model):
    nodes = [(node.op_type, node.domain, sorted(each.name for each in node.attribute)) for node in model.graph.node]
    return nodes, list(model.graph.input), list(model.graph.output), len(model.graph.initializer)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_logistic_regression_learns_and_keeps_its_form(classes, zipmap, tmp_path):
    target = NAMES[SCORES[:, :classes].argmax(1)]
    fitted, model = converted(linear_model.LogisticRegression(), target, zipmap=zipmap)
    one = trainer(model, loss="cross_entropy", lr=0.05)
    before = metrics.log_loss(target, fitted.predict_proba(X))
    assert one.evaluate((X, target))["loss"] == pytest.approx(before, rel=1e-4)

    one.fit((X, target), 60, 240, checkpoint=tmp_path, progress=False)

    exported = load(tmp_path).export()
    assert outline(exported) == outline(model)
    labels, shares = plain_session(exported).run(None, {"X": X})
    shares = np.array([[row[name] for name in fitted.classes_] for row in shares]) if zipmap else shares
    assert metrics.log_loss(target, shares) == pytest.approx(one.evaluate((X, target))["loss"], rel=1e-3)
    assert list(one.predict({"X": X})[model.graph.output[0].name]) == list(labels)
    best = linear_model.LogisticRegression(C=1e6).fit(SCALED, target)
    assert metrics.log_loss(target, shares) < 1.15 * metrics.log_loss(target, best.predict_proba(SCALED))


def test_a_regressor_trains_with_smooth_l1():
    target = np.float32(SCORES[:, :1] + 40 * (np.arange(240) % 11 == 0)[:, None])
    _, model = converted(linear_model.Ridge(), target)
    one = trainer(model, loss="smooth_l1", lr=0.1)
    one.fit((X, target), 300, 240, progress=False)
    exported = one.export()
    assert outline(exported) == outline(model)
    peer = linear_model.HuberRegressor().fit(SCALED, target[:, 0]).predict(SCALED)
    found = plain_session(exported).run(None, {"X": X})[0]
    assert abs(found - target).mean() < 1.02 * abs(peer - target[:, 0]).mean()


@pytest.mark.parametrize(
    "estimator",
    [linear_model.SGDClassifier("modified_huber", random_state=0), linear_model.LogisticRegression(), svm.LinearSVC()],
    ids=lambda each: type(each).__name__,
)
def test_modified_huber_reads_a_classifiers_margin(estimator):
    target = (SCORES[:, 0] > 0).astype(np.int64)
    fitted, model = converted(estimator, target, **{} if hasattr(estimator, "predict_proba") else {"nocl": False})
    margins = fitted.decision_function(X) * (2 * target - 1)
    expected = np.where(margins < -1, -4 * margins, np.maximum(1 - margins, 0) ** 2).mean()
    one = trainer(model, loss=losses.ModifiedHuber(), lr=0.1)
    assert one.evaluate((X, target))["loss"] == pytest.approx(expected, rel=1e-4)
    one.fit((X, target), 40, 60, progress=False)
    exported = one.export()
    assert outline(exported) == outline(model)
    accuracy = np.mean(plain_session(exported).run(None, {"X": X})[0] == target)
    assert accuracy == pytest.approx(one.evaluate((X, target), metrics="accuracy")["accuracy"])
    assert accuracy > fitted.score(X, target)
