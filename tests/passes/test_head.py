import numpy as np
import onnx
import pytest

import ort_ops
from tests.helpers import initializers, loss_and_gradients, normal, predict

TOKENS = normal(4, 4, 5)
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]])
POOL = {
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.max(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


def encoder(mask="attention_mask", shape=("n", "t", 5)):
    g = ort_ops.Builder()
    x = g.input("x", "float32", shape)
    if mask:
        g.input(mask, "int64", ["n", "t"])
    return g.model(hidden=x + g.weight("shift", np.zeros(shape[-1], np.float32)))


def scores(features, model):
    return features @ initializers(model)["head.weight"] + initializers(model)["head.bias"]


@pytest.mark.parametrize("pooling", POOL)
def test_pooling_skips_the_padding_on_either_side(pooling, device_backend):
    model = ort_ops.add_head(encoder(), 3, pooling=pooling, dropout=0.1)
    onnx.checker.check_model(model, full_check=True)
    pooled = [
        POOL[pooling](rows[real == 1]) if real.any() else np.zeros(5) for rows, real in zip(TOKENS, MASK, strict=True)
    ]
    feeds = {"x": np.where(MASK[..., None], TOKENS, np.float32(1e9)), "attention_mask": MASK}
    np.testing.assert_allclose(predict(model, **feeds), scores(np.array(pooled), model), atol=1e-6)

    _, gradients = loss_and_gradients(model, feeds, device_backend, loss=None, dropout=False)
    np.testing.assert_allclose(gradients["shift"], initializers(model)["head.weight"].mean(1) * 3 / 4, atol=1e-6)


@pytest.mark.parametrize(
    ("x", "pooling", "features"),
    [
        (TOKENS, "mean", TOKENS.mean(1)),
        (TOKENS, "last", TOKENS[:, -1]),
        (TOKENS, "none", TOKENS),
        (TOKENS[0], "mean", TOKENS[0]),
        (TOKENS[None], "max", TOKENS[None].max((2, 3))),
    ],
)
def test_a_head_fits_vectors_sequences_and_images(x, pooling, features):
    model = ort_ops.add_head(encoder(None, x.shape), 2, pooling=pooling)
    np.testing.assert_allclose(predict(model, x=x), scores(features, model), atol=1e-6)


def test_a_mask_of_another_name_is_never_passed_over():
    with pytest.raises(ort_ops.Error, match="mask='input_mask'"):
        ort_ops.add_head(encoder("input_mask"), 2)
    model = ort_ops.add_head(encoder("input_mask"), 2, mask="input_mask")
    np.testing.assert_allclose(
        predict(model, x=TOKENS, input_mask=MASK)[1], scores(TOKENS[1, :2].mean(0), model), atol=1e-6
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"pooling": "cls"}, "no pooling 'cls'"),
        ({"output": "hiden"}, "Did you mean 'hidden'"),
        ({"name": "x"}, "Rename it"),
    ],
)
def test_bad_head_settings_are_named(keywords, message):
    with pytest.raises(ort_ops.Error, match=message):
        ort_ops.add_head(encoder(), 2, **keywords)
