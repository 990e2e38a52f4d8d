"""Finds `repeat_interleave` on rows.

With a tensor of counts the exporters write dozens of nodes. Their outline gives the rows and the counts;
running the nodes on trial inputs then rules out anything that only looks alike.
"""

import numpy as np
import onnxruntime as ort

from ort_ops import limits
from ort_ops.graph import contents, control, dims, dtypes, export, files, idioms
from ort_ops.graph.value import Body, Node, Value
from ort_ops.ops import sequence_expand
from ort_ops.passes.fuse.match import Match, source

_VIEWS = ("Reshape", "Unsqueeze", "Squeeze", "Cast")
_TRIALS = ([2, 0, 3, 1], [0, 1, 0, 70, 2], [1, 1, 5, 0])  # counts
_TRIAL_SIZE = 2  # of any other dimension that is not constant


def _follow(value: Value | None, *steps: tuple[str, int]) -> Value | None:
    """Walk up through nodes of these types, each time by the given input, ignoring changes of shape."""
    for op_type, index in steps:
        node = source(value, op_type, through=_VIEWS)
        value = None if node is None else node.optional(index)
    return value


def _outline(node: Node) -> tuple[Value | None, Value | None]:
    """The rows and the counts, if the node ends one of the exporters' spellings."""
    if node.op_type == "Gather":  # dynamo
        steps = ("GatherND", 1), ("Sub", 1), ("ReduceSum", 0), ("Less", 1), ("CumSum", 0)
        return node.input(0), _follow(node.input(1), *steps)
    if node.op_type == "Concat":  # TorchScript, with a constant number of rows
        piece, cut = node.input(0), [("Split", 0)]
    elif node.op_type == "ConcatFromSequence" and (loop := source(node.input(0), "Loop")):
        insert = source(loop.bodies["body"].outputs[-1], "SequenceInsert")
        if insert is None:
            return None, None
        piece, cut = insert.input(1), [("SequenceAt", 0), ("SplitToSequence", 0)]
    else:
        return None, None
    return _follow(piece, ("Expand", 0), *cut), _follow(piece, ("Expand", 1), ("Where", 2), ("Concat", 1), *cut)


def _run_alone(result: Value, given: dict[Value, np.ndarray]) -> np.ndarray | None:
    """The result for these values, if it depends on nothing else."""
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
    region = [node for node in g.nodes if any(output in seen and output not in arrays for output in node.outputs)]
    with g.scope():
        stand_ins = {value: g.constant(array) for value, array in arrays.items()}
        copy = control.inline(Body([], region, [result]), [], stand_ins)[0]
        trial = files.to_proto(export.to_fragment(g, [idioms.widen(copy)])).SerializeToString()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return ort.InferenceSession(trial, options, ["CPUExecutionProvider"]).run(None, {})[0]
    except Exception:  # whatever fails on valid counts is something else
        return None


def _repeats_rows(result: Value, x: Value, counts: Value) -> bool:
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
        found = _run_alone(result, {x: rows, counts: numbers})
        if found is None or not np.array_equal(found, np.repeat(rows, numbers, axis=0)):
            return False
    return True


def _by_counts(node: Node) -> Match | None:
    x, counts = _outline(node)
    if x is None or counts is None or not x.shape or counts.rank != 1 or counts.dtype != dtypes.INT64:
        return None
    if dims.shapes_differ(x.shape[:1], counts.shape) or not _repeats_rows(node.output, x, counts):
        return None
    g = node.builder
    return Match("SequenceExpand", lambda: sequence_expand(x, g.vector(0, g.CumSum(counts, 0))))


def _by_one_count(node: Node) -> Match | None:
    """[N, ...] to [N, 1, ...] to [N, count, ...] to [N * count, ...]."""
    copies = source(node.input(0), "Expand", "Tile")
    opened = None if copies is None else source(copies.input(0), "Unsqueeze")
    if copies is None or opened is None or contents.integers(opened.input(1)) != [1]:
        return None
    g, x, result = node.builder, opened.input(0), node.output.shape
    factors = contents.integers(copies.input(1))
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

    def build() -> Value:
        rows = idioms.size_of(x, 0)
        # An empty Y states the number of rows, so that the kernel need not read it back from the GPU.
        return sequence_expand(x, idioms.arange(rows + 1) * count, idioms.full(g.vector(rows * count, 0), 0, x))

    return Match(f"SequenceExpand, each row {count} times", build)


def find(node: Node) -> Match | None:
    if node.output.dtype not in dtypes.FLOATS:
        return None
    return _by_one_count(node) if node.op_type in ("Reshape", "Flatten") else _by_counts(node)
