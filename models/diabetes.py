"""A robust regressor of disease progression: smooth L1, with a learned gate on each feature.

Data: Efron, Hastie, Johnstone and Tibshirani, "Least Angle Regression" (2004), as scikit-learn ships it.
"""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import HuberRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ort_ops
from models.task import Task, hold_out, uniform

HIDDEN = 8
SIGMA = 50**-0.5  # errors beyond 50 points count linearly


def mean_absolute_error(predicted: np.ndarray, target: np.ndarray) -> float:
    return float(np.abs(predicted.reshape(-1) - target.reshape(-1)).mean())


def task() -> Task:
    x, y = load_diabetes(return_X_y=True, scaled=False)
    train, test = hold_out(x, y.astype(np.float32))
    random, features = np.random.RandomState(0), x.shape[1]

    # The scaling is part of the graph, as constants, so the trained file takes raw measurements.
    g = ort_ops.Builder()
    scaled = (g.input("x", "float32", ["rows", features]) - train["x"].mean(0)) / train["x"].std(0)
    gated = ort_ops.ops.elementwise_mul(scaled, g.Sigmoid(g.weight("gate", np.zeros(features, np.float32))), axis=1)
    hidden = gated @ g.weight("hidden.weight", uniform(random, features, features, HIDDEN))
    hidden = g.Tanh(hidden + g.weight("hidden.bias", uniform(random, features, HIDDEN)))
    score = hidden @ g.weight("out.weight", uniform(random, HIDDEN, HIDDEN, 1)) + g.weight("out.bias", [0.0])
    model = g.model(progression=score * train["target"].std() + train["target"].mean())

    def huber() -> float:
        peer = make_pipeline(StandardScaler(), HuberRegressor()).fit(train["x"], train["target"])
        return mean_absolute_error(peer.predict(test["x"]), test["target"])

    options = {"loss": ort_ops.losses.SmoothL1(sigma=SIGMA), "optimizer": "adamw", "lr": 0.01}
    return Task(model, train, test, options, 20, score=mean_absolute_error, baselines={"HuberRegressor": huber})
