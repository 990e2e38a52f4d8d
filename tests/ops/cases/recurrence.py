from tests.ops.cases import Case, integers, normal


def layer(gates, directions):
    return [
        normal(3, 2, directions * gates * 2),
        normal(directions, gates * 2, 2),
        *normal(2, directions, 2, 2),
        normal(directions, 2),
    ]


def backwards(gates, directions):
    saved = normal(directions, 3, 2, 2), normal(directions, 3, 2, 8) / 2
    return [normal(3, 2, directions * 2), normal(directions, gates * 2, 2), *normal(2, directions, 2, 2), *saved]


CASES = [
    Case("Recurrence", "lstm", [*layer(4, 2), integers([2, 3])], costly=True),
    Case("Recurrence", "gru", layer(3, 1), {"gru": 1, "reverse": 1}, costly=True),
    Case("Recurrence", "gates", layer(3, 1), error="R has shape [1, 6, 2], but needs a layer's shape, [1, 8, 2]."),
    Case("RecurrenceGrad", "lstm", backwards(4, 1), costly=True),
    Case("RecurrenceGrad", "gru", [*backwards(3, 2), integers([3, 1])], {"gru": 1}, costly=True),
]
