"""Exact sizes and indices, against Python's integers."""

import operator

import numpy as np
import pytest

from ort_ops.ir import sizes
from ort_ops.regions.indices import Index, Loop, Quotient, flat, reshaped

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, sizes.larger, sizes.smaller]


@pytest.mark.parametrize("seed", range(20))
def test_a_formula_gives_the_integers_result_for_every_batch_that_passes_its_guards(seed):
    random, passed = np.random.default_rng(seed), 0
    for _ in range(20):
        recipe = [(random.choice(OPERATIONS), *random.integers(0, 6 + step, 2)) for step in range(5)]

        def results(a, b, c, recipe=recipe):
            found = [a, b, c, 2, 3, 8]
            for function, left, right in recipe:
                divides = function in (operator.floordiv, operator.mod)
                found.append(function(found[left], abs(found[right]) + 1 if divides else found[right]))
            return found

        algebra = sizes.Algebra()
        formulas = results(*map(algebra.variable, random.integers(2, 30, 3).tolist()))
        for batch in random.integers(2, 30, (10, 3)).tolist():
            if (evaluate := algebra.evaluator(batch)) is not None:
                assert list(map(evaluate, formulas)) == results(*batch)
                passed += 1
    assert passed > 50


def test_sizes_that_are_equal_get_one_formula():
    algebra = sizes.Algebra()
    n, m = algebra.variable(9), algebra.variable(4)
    assert (n + 2 - 3) // 2 + 1 is (n - 1) // 2 + 1 is (n + 1) // 2
    assert sizes.ratio((n + 1) * m * 6, n * 2 + 2) is m * 3
    assert sizes.ratio(n * m + 1, n) is None
    assert sizes.same(m * 2 + 1, n) and algebra.evaluator([11, 5]) and not algebra.evaluator([11, 4])


def value_of(index, turns):
    def variable(each):
        return value_of(each.dividend, turns) // each.divisor if isinstance(each, Quotient) else turns[each]

    return index.constant + sum(step * variable(each) for each, step in index.steps.items())


@pytest.mark.parametrize("seed", range(20))
def test_a_position_after_reshapes_and_transposes_is_numpys(seed):
    random = np.random.default_rng(seed)

    def some_shape():
        return np.bincount(random.integers(0, 3, 4), np.log([2, 2, 3, 5]), 3)

    shapes = [np.exp(some_shape()).round().astype(int).tolist() for _ in range(3)]
    array, order = np.arange(60).reshape(shapes[0]), random.permutation(3).tolist()
    turned = array.reshape(shapes[1]).transpose(order)
    loops = [Loop(size) for size in shapes[2]]
    at = reshaped([*map(Index.of, loops)], shapes[2], turned.shape)
    place = flat(reshaped([at[order.index(axis)] for axis in range(3)], shapes[1], shapes[0]), shapes[0])
    found = [value_of(place, dict(zip(loops, turns, strict=True))) for turns in np.ndindex(*shapes[2])]
    assert found == turned.ravel().tolist()
