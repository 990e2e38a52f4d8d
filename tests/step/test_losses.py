import warnings

import numpy as np
import pytest

import ort_ops
from ort_ops import losses
from tests.helpers import assert_same_bits, bare_weight, linear, loss_and_gradients, normal, trainer
from tests.support import finite_differences

SCORES = normal(6, 4, dtype=np.float64) * 2
SCORES[0, 0] = 0  # where Relu and Abs have corners
VALUES = normal(6, 4, seed=1, dtype=np.float64)
BITS = (VALUES > 0).astype(np.float64)
CLASSES = np.array([0, 3, 1, 1, 2, 3])
IGNORING = np.array([0, -100, 1, 1, -100, 3])
WEIGHTS = [0.5, 2.0, 1.0, 3.0]


def ours(loss, scores, target, backend="standard", **more):
    batch = {"x": np.zeros_like(scores), "target": target, **more}
    value, gradients = loss_and_gradients(bare_weight(scores), batch, backend, loss=loss)
    return value, gradients["w"]


@pytest.mark.parametrize(
    ("loss", "function", "keywords", "target"),
    [
        ("mse", "mse_loss", {}, VALUES),
        ("l1", "l1_loss", {}, VALUES),
        ("binary_cross_entropy", "binary_cross_entropy_with_logits", {}, BITS * 0.75),
        (losses.BinaryCrossEntropy(pos_weight=3), "binary_cross_entropy_with_logits", {"pos_weight": [3.0]}, BITS),
        (
            losses.BinaryCrossEntropy(pos_weight=WEIGHTS),
            "binary_cross_entropy_with_logits",
            {"pos_weight": WEIGHTS},
            BITS,
        ),
        ("cross_entropy", "cross_entropy", {}, IGNORING),
        (losses.CrossEntropy(ignore_index=1), "cross_entropy", {"ignore_index": 1}, CLASSES),
        (losses.CrossEntropy(class_weights=WEIGHTS), "cross_entropy", {"weight": WEIGHTS}, CLASSES),
        (
            losses.CrossEntropy(class_weights=WEIGHTS, label_smoothing=0.2),
            "cross_entropy",
            {"weight": WEIGHTS, "label_smoothing": 0.2},
            IGNORING,
        ),
    ],
)
def test_named_losses_match_pytorch(loss, function, keywords, target, device_backend):
    torch = pytest.importorskip("torch")
    scores = torch.tensor(SCORES, requires_grad=True)
    keywords = {k: torch.tensor(v, dtype=torch.float64) if isinstance(v, list) else v for k, v in keywords.items()}
    expected = getattr(torch.nn.functional, function)(scores, torch.tensor(target), **keywords)
    expected.backward()

    value, gradient = ours(loss, SCORES, target, device_backend)

    # ONNX Runtime's float64 LogSoftmax is good to only about 1e-8 on CUDA.
    tolerance = 1e-7 if (device_backend, function) == ("cuda", "cross_entropy") else 1e-9
    assert value == pytest.approx(expected.item(), rel=tolerance)
    np.testing.assert_allclose(gradient, scores.grad, atol=tolerance)


def smooth_l1(x, y=VALUES, beta=0.25):
    return np.where(np.abs(x - y) < beta, 0.5 * (x - y) ** 2 / beta, np.abs(x - y) - beta / 2).sum(1)


def modified_huber(x, y):
    return np.where(x * (2 * y - 1) < -1, -4 * x * (2 * y - 1), np.maximum(1 - x * (2 * y - 1), 0) ** 2)


def surprise(x, labels, axis=-1):
    chosen = np.take_along_axis(x, np.expand_dims(labels, axis), axis).squeeze(axis)
    return np.log(np.exp(x).sum(axis)) - chosen


ROWS = np.array([1, 0, 2, 0.5, 1, 3])
SOME_IGNORED = np.where(VALUES > 1, 9, BITS)
FORMULAS = {
    "smooth L1 sums each row": (losses.SmoothL1(sigma=2), VALUES, lambda x: smooth_l1(x).mean()),
    "weighted smooth L1": (
        losses.SmoothL1(sigma=2, sample_weight=True),
        VALUES,
        lambda x: np.average(smooth_l1(x), 0, ROWS),
    ),
    "weighted MSE": (
        losses.MSE(sample_weight=True),
        VALUES,
        lambda x: np.average(((x - VALUES) ** 2).mean(1), 0, ROWS),
    ),
    "modified Huber": (losses.ModifiedHuber(), BITS, lambda x: modified_huber(x, BITS).mean()),
    "modified Huber with classes": (
        losses.ModifiedHuber(class_weights=[1, 4], ignore_index=9),
        SOME_IGNORED,
        lambda x: np.average(modified_huber(x, BITS), None, (1 + 3 * BITS) * (SOME_IGNORED != 9)),
    ),
    "smoothed binary": (
        losses.BinaryCrossEntropy(label_smoothing=0.2, ignore_index=9),
        SOME_IGNORED,
        lambda x: (np.logaddexp(0, x) - x * (BITS * 0.8 + 0.1))[SOME_IGNORED != 9].mean(),
    ),
    "class and sample weights": (
        losses.CrossEntropy(class_weights=WEIGHTS, sample_weight=True),
        CLASSES,
        lambda x: np.average(surprise(x, CLASSES), 0, ROWS * np.take(WEIGHTS, CLASSES)),
    ),
    "a function": (lambda y, t: (y - t) ** 4, VALUES, lambda x: ((x - VALUES) ** 4).mean()),
    "a function of labels": (
        losses.Custom(
            lambda y, t: y.builder.GatherElements(y * y, t[:, None], axis=1).sum(),
            target_dtype="int64",
            target_shape=[6],
        ),
        CLASSES,
        lambda x: (x[np.arange(6), CLASSES] ** 2).sum(),
    ),
    "two losses of one target": (
        losses.MSE() + 3 * losses.L1(),
        VALUES,
        lambda x: ((x - VALUES) ** 2).mean() + 3 * np.abs(x - VALUES).mean(),
    ),
}


@pytest.mark.parametrize("case", FORMULAS)
def test_losses_match_their_formulas(case, device_backend):
    loss, target, formula = FORMULAS[case]
    more = {"sample_weight": ROWS} if getattr(loss, "sample_weight", False) else {}
    value, gradient = ours(loss, SCORES, target, device_backend, **more)
    assert value == pytest.approx(formula(SCORES), rel=1e-7)
    np.testing.assert_allclose(gradient, finite_differences(formula, SCORES), atol=1e-7)


@pytest.mark.parametrize("axis", [-1, 1])
def test_cross_entropy_takes_any_class_axis(axis):
    scores = normal(2, 3, 4, dtype=np.float64)
    labels = np.arange(scores.size // scores.shape[axis]).reshape(2, -1) % 3
    value, gradient = ours(losses.CrossEntropy(axis=axis), scores, labels)
    assert value == pytest.approx(surprise(scores, labels, axis).mean())
    np.testing.assert_allclose(
        gradient, finite_differences(lambda x: surprise(x, labels, axis).mean(), scores), atol=1e-8
    )


def two_heads():
    g = ort_ops.Builder()
    x = g.input("x", "float64", ["n", 4])
    return g.model(kind=x + g.weight("a", SCORES[1]), size=x * g.weight("b", SCORES[2]))


def test_a_weighted_sum_over_two_outputs():
    loss = losses.CrossEntropy(output="kind", target="label") + 0.5 * losses.MSE(output="size", target="wanted")
    value, gradients = loss_and_gradients(two_heads(), {"x": SCORES, "label": CLASSES, "wanted": VALUES}, loss=loss)

    def formula(a, b):
        return surprise(SCORES + a, CLASSES).mean() + 0.5 * ((SCORES * b - VALUES) ** 2).mean()

    assert value == pytest.approx(formula(SCORES[1], SCORES[2]))
    np.testing.assert_allclose(
        gradients["a"], finite_differences(lambda a: formula(a, SCORES[2]), SCORES[1]), atol=1e-7
    )
    np.testing.assert_allclose(
        gradients["b"], finite_differences(lambda b: formula(SCORES[1], b), SCORES[2]), atol=1e-7
    )


def test_a_loss_that_names_a_missing_output_says_which_exist():
    for options in ({"loss": losses.MSE(output="sise")}, {"loss": "mse", "output": "sise"}):
        with pytest.raises(ort_ops.Error, match=r"'sise'.*outputs are 'kind', 'size'"):
            trainer(two_heads(), **options)


def test_the_models_own_output_can_be_the_loss(backend):
    g = ort_ops.Builder()
    x, t = g.input("x", "float64", ["n", 4]), g.input("t", "float64", ["n", 4])
    model = g.model(loss=ort_ops.ops.smooth_l1_loss(x * g.weight("w", SCORES[1]), t, sigma=2))
    value, gradients = loss_and_gradients(model, {"x": SCORES, "t": VALUES}, backend, loss=None)
    assert value == pytest.approx(smooth_l1(SCORES * SCORES[1]).mean())
    np.testing.assert_allclose(
        gradients["w"], finite_differences(lambda w: smooth_l1(SCORES * w).mean(), SCORES[1]), atol=1e-7
    )


def test_4096_float16_differences_of_300_do_not_overflow(backend):
    batch = {"x": np.full((4096, 1), 300, np.float16), "target": np.zeros((4096, 1), np.float16)}
    assert float(trainer(bare_weight(batch["target"]), backend, loss="smooth_l1").step(batch)) == 299.5


def test_a_wholly_ignored_batch_gives_zero():
    value, gradient = ours("cross_entropy", SCORES, np.full(6, -100))
    assert value == 0
    assert not gradient.any()


def test_huge_and_masked_logits_stay_finite():
    scores = np.array([[1e4, -1e4, 0], [0, 0, 0]], np.float32)
    batch = {"x": np.array([[0, 0, 0], [0, 0, -np.inf]]), "target": [1, 0]}
    assert float(trainer(bare_weight(scores), loss="cross_entropy").step(batch)) == pytest.approx(1e4 + np.log(2) / 2)
    assert ours("binary_cross_entropy", scores[:1], np.array([[0, 1, 1]]))[0] == pytest.approx((2e4 + np.log(2)) / 3)


def test_a_flat_target_fits_one_column_but_nothing_broadcasts():
    x, y = normal(5, 3), normal(5, seed=1)
    flat, column = (loss_and_gradients(linear(), {"x": x, "target": t}, loss="mse") for t in (y, y[:, None]))
    assert_same_bits(flat[1], column[1])
    wide = trainer(linear(outputs=5), loss="mse")
    for target in (y, y[:, None], y[None, :]):
        with pytest.raises(ort_ops.Error, match="'target' has shape"):
            wide.step({"x": x, "target": target})


def test_a_target_does_not_broadcast_along_an_unnamed_size(device_backend):
    with pytest.raises(ort_ops.Error, match=r"'target' does not fit 'y', and is never broadcast"):
        trainer(linear(rows=None), device_backend, loss="mse").step({"x": normal(5, 3), "target": [[1.0]]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`loss` is required"),
        ({"loss": "crossentropy"}, "Did you mean 'cross_entropy'"),
        ({"loss": losses.MSE}, r"add \(\)"),
        ({"loss": lambda y, t: 1.0}, "must return a value"),
        ({"loss": losses.CrossEntropy(class_weights=[1, 2])}, "each of the 3 classes"),
        ({"loss": losses.CrossEntropy(label_smoothing=2)}, "label_smoothing is 2"),
        ({"loss": lambda y, t: y * y.builder.weight("scale", [1.0])}, "'scale', which would not train"),
        ({"loss": losses.CrossEntropy(axis=2)}, "class axis is 2"),
        ({"loss": "mse", "optimiser": "sgd"}, "Did you mean 'optimizer'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ort_ops.Error, match=message):
        trainer(linear(outputs=3), **options)


def scoring(*shape):
    g = ort_ops.Builder()
    return g.model(y=g.input("x", "float32", shape) * g.weight("gain", [1.0]))


@pytest.mark.parametrize("shape", [(2, 5, 5, 5), ("n", 5, 5), ("n", 21, "h", "w"), ("n", 3, "t"), ("n", "c", "h", "w")])
def test_a_class_axis_that_could_be_either_is_pointed_out(shape):
    with pytest.warns(UserWarning, match=r"classes may be on axis 1 or on the last.*CrossEntropy\(axis=1\)"):
        trainer(scoring(*shape), loss="cross_entropy")
    with warnings.catch_warnings(action="error"):
        trainer(scoring(*shape), loss=losses.CrossEntropy(axis=-1))


@pytest.mark.parametrize("shape", [(5, 5), ("n", "t", 5), ("n", "t", "v"), (2, 7, 5), ("n", "h", "w", 5)])
def test_a_class_axis_that_is_plain_is_not(shape):
    with warnings.catch_warnings(action="error"):
        trainer(scoring(*shape), loss="cross_entropy")
