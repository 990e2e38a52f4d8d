"""A linear classifier of tumours under the modified Huber loss.

Data: Wolberg, Street and Mangasarian, Breast Cancer Wisconsin (Diagnostic), as scikit-learn ships it.
"""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ort_ops
from models.task import Task, hold_out, uniform


def task() -> Task:
    x, y = load_breast_cancer(return_X_y=True)
    train, test = hold_out(x, y.astype(np.float32))
    features = x.shape[1]

    g = ort_ops.Builder()
    scaled = (g.input("x", "float32", ["rows", features]) - train["x"].mean(0)) / train["x"].std(0)
    weight = g.weight("weight", uniform(np.random.RandomState(0), features, features, 1))
    model = g.model(benign=scaled @ weight + g.weight("bias", [0.0]))

    def sgd_classifier() -> float:
        peer = make_pipeline(StandardScaler(), SGDClassifier(loss="modified_huber", random_state=0))
        return float(peer.fit(train["x"], train["target"]).score(test["x"], test["target"]))

    options = {"loss": "modified_huber", "optimizer": ort_ops.optim.SGD(0.01, momentum=0.9, weight_decay=1e-3)}
    return Task(model, train, test, options, 20, baselines={"SGDClassifier": sgd_classifier})
