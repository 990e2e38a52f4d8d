"""SeededDropout: dropout whose mask is a pure function of keys, step and position, and so is never stored."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Value, define, dtypes, idioms, made_by, rule
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank

PRIME = 2**31 - 1  # squares of residues fit int64
_KEYS = 4
_STEPS = 2**32  # what Step holds above this is added to every position
_KEY_LIMIT = 2**29  # leaves room for 2^31 positions before the first square overflows


def draw_keys(seed: int, stream: int) -> list[int]:
    """The attribute `keys` for one of a model's dropout nodes."""
    return (np.random.SeedSequence([seed, stream]).generate_state(_KEYS**2) >> 3).tolist()


def _random_integers(positions: Any, step: Any, keys: Sequence[int], mod: Callable[[Any, int], Any]) -> Any:
    """Uniform integers below the prime, from arrays or graph values."""

    def scramble(x: Any, by: Any) -> Any:
        """A polynomial of high degree modulo a prime, whose values at consecutive integers look independent."""
        x = x + by[0]
        for index in range(1, _KEYS):
            x = mod(x * x + by[index], PRIME)
        return x

    if not isinstance(step, Value):
        positions, step = positions + step // _STEPS, step % _STEPS
    elif made_by(step, "Add"):  # as `shifted` does. A plain counter is spared this, since WebGPU has only int32
        positions, step = positions + step / _STEPS, mod(step, _STEPS)
    return scramble(positions, mod(scramble(step, np.array(keys, np.int64).reshape(_KEYS, _KEYS)), _KEY_LIMIT))


def shifted(step: Value, by: Value) -> Value:
    """The input Step that draws this step's mask from a later position on."""
    return step + step.builder.Mod(by, PRIME) * _STEPS


def kept(like: Value, step: Value, ratio: Value, keys: Sequence[int]) -> Value:
    """The mask, in standard operators."""
    drawn = _random_integers(idioms.positions(like), step, keys, like.builder.Mod)
    return drawn >= ((ratio * PRIME).astype(dtypes.INT64) if ratio.known is None else int(ratio.known.item() * PRIME))


def _check(x: Any, step: Any, ratio: Any, keys: Sequence[int]) -> None:
    if len(keys) != _KEYS**2 or not all(0 <= key < _KEY_LIMIT for key in keys):
        raise InputError("keys must be 16 integers from 0 to 2^29 - 1.")
    check_rank("Step", step, 0)
    check_rank("Ratio", ratio, 0)


def _reference(x: np.ndarray, step: np.ndarray, ratio: np.ndarray, keys: Sequence[int]) -> list[np.ndarray]:
    drawn = _random_integers(np.arange(x.size).reshape(x.shape), step, keys, np.mod)
    return [x * ((drawn >= int(ratio * PRIME)) / (1 - ratio) if ratio < 1 else 0)]


def _decompose(x: Value, step: Value, ratio: Value, keys: Sequence[int]) -> list[Value]:
    x, scale = idioms.widen(x), x.builder.Where(ratio < 1, 1 / (1 - ratio), 0)
    return [x * (kept(x, step, ratio, keys).astype(x) * scale.astype(x))]


SEEDED_DROPOUT = define(
    "SeededDropout",
    INTERNAL_DOMAIN,
    inputs=(Port("X"), Port("Step", types=("int64",)), Port("Ratio", types=("float64",))),
    outputs=(Port("Y"),),
    attributes={"keys": [0] * _KEYS**2},
    check=_check,
    reference=_reference,
    decompose=_decompose,
    sized_by=(),
    autocast="follows",
)


@rule("SeededDropout", INTERNAL_DOMAIN)
def _gradient(node: Node, d_y: Value) -> Gradients:
    (_, step, ratio), attributes = SEEDED_DROPOUT.arguments(node)
    assert ratio is not None

    def by_ratio() -> Value:
        product = (d_y.astype(dtypes.DOUBLE) * node.output.astype(dtypes.DOUBLE)).sum()
        return idioms.masked(product / (1 - ratio), ratio < 1)

    return [SEEDED_DROPOUT(d_y, step, ratio, name=f"{node.name}_grad", **attributes)[0], None, by_ratio]
