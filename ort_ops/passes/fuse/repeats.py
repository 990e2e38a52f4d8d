"""Finds `repeat_interleave` on rows.

With a tensor of counts the exporters write dozens of nodes. Their outline gives the rows and the counts;
running the nodes on trial inputs then rules out anything that only looks alike.
"""

import numpy as np

from ort_ops import limits
from ort_ops.ir import Body, Node, Results, Value, contents, control, dims, dtypes, idioms, made_by, pattern
from ort_ops.ir.formulas import ANY, Formula, behind, op
from ort_ops.ir.graph import Remark
from ort_ops.onnx_io import export
from ort_ops.ops import sequence_expand

_TRIALS = ([2, 0, 3, 1], [0, 1, 0, 70, 2], [1, 1, 5, 0])  # counts
_TRIAL_SIZE = 2  # of any other dimension that is not constant


def _unshaped(value: Value) -> Value:
    while node := made_by(value, "Reshape", "Unsqueeze", "Squeeze", "Cast"):
        value = node.input(0)
    return value


def _path(end: Formula, *steps: tuple[str, int]) -> Formula:
    """Leads up through nodes of these types, each time by the given input, ignoring changes of shape."""
    for op_type, index in reversed(steps):
        end = behind(_unshaped, op[op_type](*[ANY] * index, end))
    return end


def _last_inserted(sequence: Value) -> Value | None:
    loop = made_by(sequence, "Loop")
    insert = loop and made_by(loop.bodies["body"].outputs[-1], "SequenceInsert")
    return insert.input(1) if insert else None


def _outline(x: Formula, counts: Formula) -> Formula:
    def piece(*cut: tuple[str, int]) -> Formula:
        return behind(_unshaped, op.Expand(_path(x, *cut), _path(counts, ("Where", 2), ("Concat", 1), *cut)))

    dynamo = op.Gather(x, _path(counts, ("GatherND", 1), ("Sub", 1), ("ReduceSum", 0), ("Less", 1), ("CumSum", 0)))
    unrolled = op.Concat(piece(("Split", 0)))  # TorchScript, with a constant number of rows
    looped = op.ConcatFromSequence(behind(_last_inserted, piece(("SequenceAt", 0), ("SplitToSequence", 0))))
    return dynamo | unrolled | looped


def _run_alone(last: Node, given: dict[Value, np.ndarray]) -> np.ndarray | None:
    """The node's result for these values, if it depends on nothing else."""
    result = last.output
    g, seen, pending = result.builder, set(given), [result]
    sizes = {dim: size for value in given for dim, size in zip(value.shape or (), given[value].shape, strict=True)}
    arrays = dict(given)
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        entries = None if value.known is None else [sizes.get(entry, entry) for entry in value.known.flat]
        if value.known is not None and value.dtype and all(isinstance(entry, int) for entry in entries or ()):
            arrays[value] = np.array(entries, value.dtype.numpy()).reshape(value.known.shape)
        elif value.producer is None:
            return None
        else:
            pending += [each for each in value.producer.reads if each is not None]
    nodes = [*g.nodes, last]  # the sweep has not put the last one back yet
    region = [node for node in nodes if any(output in seen and output not in arrays for output in node.outputs)]
    with g.scope():
        stand_ins = {value: g.constant(array) for value, array in arrays.items()}
        copy = control.inline(Body([], region, [result]), [], stand_ins)[0]
        try:
            return export.evaluate(g, {}, [idioms.widen(copy)])[0]
        except Exception:  # whatever fails on valid counts is something else
            return None


def _repeats_rows(node: Node, x: Value, counts: Value) -> bool:
    assert x.shape and counts.shape and x.dtype
    fixed = next((size for size in (x.shape[0], counts.shape[0]) if isinstance(size, int)), None)
    if limits.extent(size for size in (*x.shape[1:], fixed) if isinstance(size, int)) > limits.MOST_MADE_UP:
        return False
    for trial in _TRIALS:
        numbers = np.zeros(fixed or len(trial), np.int64)
        numbers[np.linspace(0, len(numbers) - 1, len(trial)).astype(int)] = trial
        numbers[0] += not numbers.any()
        shape = [len(numbers), *(size if isinstance(size, int) else _TRIAL_SIZE for size in x.shape[1:])]
        rows = np.random.default_rng(0).normal(size=shape).astype(x.dtype.numpy())
        found = _run_alone(node, {x: rows, counts: numbers})
        if found is None or not np.array_equal(found, np.repeat(rows, numbers, axis=0)):
            return False
    return True


@pattern("repeat_interleave", _outline)
def by_counts(node: Node, x: Value, counts: Value) -> Results:
    if node.output.dtype not in dtypes.FLOATS or not x.shape or counts.rank != 1 or counts.dtype != dtypes.INT64:
        return None
    if dims.shapes_differ(x.shape[:1], counts.shape) or not _repeats_rows(node, x, counts):
        return None
    g = node.builder
    g.remarks[node] = Remark("SequenceExpand")
    return sequence_expand(x, g.vector(0, g.CumSum(counts, 0)))


@pattern(
    "repeat_interleave",
    lambda x, axes: op["Reshape", "Flatten"](op["Expand", "Tile"](op.Unsqueeze(x, axes)).named("copies")),
)
def by_one_count(node: Node, x: Value, axes: Value, copies: Node) -> Results:
    """[N, ...] to [N, 1, ...] to [N, count, ...] to [N * count, ...]."""
    g, result, factors = node.builder, node.output.shape, contents.integers(copies.input(1))
    if x.dtype not in dtypes.FLOATS or contents.integers(axes) != [1]:
        return None
    if not x.shape or not result or result[1:] != x.shape[1:]:
        return None
    if copies.op_type == "Tile":
        is_only_axis_1 = factors is not None and set(factors[:1] + factors[2:]) == {1}
        count = factors[1] if is_only_axis_1 else None
    else:
        shape = copies.output.shape or ()
        count = shape[1] if shape[:1] + shape[2:] == x.shape else None
    if not isinstance(count, int) or count < 2:
        return None
    g.remarks[node], rows = Remark(f"SequenceExpand, each row {count} times"), idioms.size_of(x, 0)
    # An empty Y states the number of rows, so that the kernel need not read it back from the GPU.
    return sequence_expand(x, idioms.arange(rows + 1) * count, idioms.full(g.vector(rows * count, 0), 0, x))
