"""Einsum, with ellipses, broadcasting, and letters that repeat or appear only once."""

import string
from functools import partial

from ort_ops.ir import Gradients, Node, Value, idioms, rule
from ort_ops.ir.idioms import shape_of, size_of
from ort_ops.ops.sum_to_shape import sum_to_shape


def _explicit_terms(node: Node) -> tuple[list[str], str]:
    """The letters of each input and of the output, with no ellipsis."""
    equation = node.attribute("equation").replace(" ", "")
    left, arrow, output = equation.partition("->")
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms = left.split(",")
    widths = [
        idioms.static_rank(node.input(index)) - len(term) + 3 if "..." in term else 0
        for index, term in enumerate(terms)
    ]
    spelled = [
        term.replace("...", spare[max(widths) - width : max(widths)]) for term, width in zip(terms, widths, strict=True)
    ]
    return spelled, output.replace("...", spare[: max(widths)])


def _operand_gradient(node: Node, dy: Value, index: int) -> Value:
    g, x = node.builder, node.input(index)
    terms, output = _explicit_terms(node)
    own, others = terms[index], [output, *terms[:index], *terms[index + 1 :]]
    distinct = list(dict.fromkeys(own))
    shared = "".join(letter for letter in distinct if any(letter in term for term in others))
    operands = [dy, *node.inputs[:index], *node.inputs[index + 1 :]]
    result = dy if others == [shared] else g.Einsum(*operands, equation=f"{','.join(others)}->{shared}")
    # A letter's second place in a term is a new axis, on whose diagonal the gradient lies.
    is_kept = [letter in shared and own.index(letter) == axis for axis, letter in enumerate(own)]
    if not all(is_kept):
        result = g.Unsqueeze(result, [axis for axis, kept in enumerate(is_kept) if not kept])
    result = sum_to_shape(idioms.expand(result, shape_of(x)), shape_of(x))
    for axis, letter in enumerate(own):
        if (first := own.index(letter)) != axis:
            steps = idioms.arange(size_of(x, axis))
            rows, columns = (steps[(..., *[None] * (len(own) - 1 - each))] for each in (first, axis))
            result = idioms.masked(result, rows.equal(columns))
    return result


@rule("Einsum")
def einsum(node: Node, dy: Value) -> Gradients:
    return [partial(_operand_gradient, node, dy, index) for index in range(len(node.inputs))]
