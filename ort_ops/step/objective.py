"""What a loss sees while it adds itself to a graph, and what it leaves behind."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ort_ops.errors import ModelError
from ort_ops.ir import Shape, Symbol, Value, ValueCheck, dims, dtypes, idioms, origin
from ort_ops.ir.graph import RELEASED
from ort_ops.passes.model import probabilities
from ort_ops.passes.model.lora import Adapter
from ort_ops.passes.program import Program
from ort_ops.ragged import levels, names
from ort_ops.step.status import literal
from ort_ops.target import Target

SHAPE_COMPLAINT = "The shape of "  # starts the name of the node that fails when a target does not fit


@dataclass(frozen=True)
class Term:
    """One loss: its mean over the batch, and how much that batch counts among others."""

    mean: Value
    count: Value
    counted_shape: Shape | None = None  # where the count is just the size of a shape


def group_by_count(terms: Sequence[Term]) -> list[Term]:
    """The terms, with those added up whose counts keep one proportion from batch to batch."""
    groups: dict[object, Term] = {}
    for term in terms:
        sizes = term.counted_shape
        key = term.count if sizes is None else tuple(sorted(size.name for size in sizes if isinstance(size, Symbol)))
        groups[key] = replace(term, mean=groups[key].mean + term.mean) if key in groups else term
    return list(groups.values())


@dataclass
class Objective:
    program: Program
    default_output: str | None
    adapters: Sequence[Adapter] = ()
    trains_the_base: bool = False
    targets: list[Target] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)  # one for each target
    checks: list[ValueCheck] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.checks += self.program.checks
        # Operators see only the level that they work on.
        inputs = self.program.builder.inputs
        for name, value in inputs.items():
            if own := names.of_levels(name, inputs):
                found = levels.value_checks([inputs[each].astype(dtypes.INT64) for each in own], value)
                for label, checks in zip(own, found, strict=True):
                    self.checks += [replace(each, message=f"{literal(repr(label))}: {each.message}") for each in checks]

    def output(self, name: str | None) -> Value:
        """One of the model's outputs, or any other named value."""
        outputs, named = self.program.outputs, self.program.builder.named
        floats = [each for each, value in outputs.items() if not dtypes.is_exact(value.dtype)]  # a label may come first
        name = next(each for each in (name, self.default_output, *floats, *outputs, "") if each is not None)
        name = name if name in outputs or name in named or RELEASED + name not in named else RELEASED + name
        if name not in outputs and name not in named:
            raise ModelError(
                f"The loss reads the output {name!r}, which the model does not have. "
                f"Its outputs are {', '.join(map(repr, outputs))}."
            )
        return outputs[name] if name in outputs else named[name]

    def scores(self, name: str | None, *, is_binary: bool = False) -> Value:
        """The output as a named loss needs it. A yes or no may need the margin behind a classifier's two columns."""
        value = self.output(name)
        if is_binary and name is None is self.default_output and value is not next(iter(self.program.outputs.values())):
            value = probabilities.decision_function(value)
        if value.dtype not in dtypes.FLOATS or value.container is not None:
            raise ModelError(
                f"The loss reads {value.name!r}, which is {dtypes.show(value.dtype)}, but needs a float tensor. "
                f"Choose another `output`: the model has {', '.join(map(repr, self.program.outputs))}."
            )
        if not value.rank:
            found = "has no declared rank" if value.rank is None else "is a scalar"
            raise ModelError(
                f"The loss reads {value.name!r}, which {found}, but needs [rows, ...]. "
                "Declare its shape, or give no loss (loss=None) if it is the loss."
            )
        return value

    def public_shape(self, value: Value) -> Shape | None:
        """The value's shape in terms of the inputs' sizes, as far as inference or the model tells."""
        if value.shape is None:
            return None
        stated = next((each.shape for each in self.program.source.graph.outputs if each.name == value.name), None)
        hints = [None] * len(value.shape) if stated is None or len(stated) != len(value.shape) else list(stated)
        public = {size for each in self.program.builder.inputs.values() for size in each.shape or ()}

        def best(size: dims.Dim, hint: object) -> dims.Dim:
            if isinstance(size, int) or size in public:
                return size
            named = Symbol(str(hint))
            return named if named in public and not isinstance(hint, int) else dims.fresh("input")

        return tuple(map(best, value.shape, hints))

    def input(self, name: str, dtype: dtypes.DataType | None, shape: Shape | None) -> Value:
        """A new input of the batch, or the one that has this name already."""
        g = self.program.builder
        if name not in g.inputs:
            if name in g.named:
                g.release(name)
            return g.add_input(name, Value(g, dtype, shape))
        found = g.inputs[name]
        if dims.shapes_differ(found.shape, shape):
            raise ModelError(
                f"The loss needs {name!r} to be {dims.show(shape)}, but an input of that name is "
                f"{dims.show(found.shape)}. Give the loss another `target` name."
            )
        return found if dtype is None else found.astype(dtype)

    def record(self, target: Target, output: Value) -> None:
        self.targets.append(target)
        self.outputs.append(output)

    def target(self, target: Target, output: Value, dtype: dtypes.DataType | None) -> Value:
        """The target for an output: of its shape, less the class axis if there is one."""

        def fitted(shape: Shape | None) -> Shape | None:
            if shape is None or target.kind != "classes":
                return shape
            return tuple(size for axis, size in enumerate(shape) if axis != target.axis % len(shape))

        shape, found = fitted(self.public_shape(output)), self._levels(output)
        if shape and found:
            shape = (self._ragged_rows(target, shape[0], found[-1]), *shape[1:])
        given = self.input(target.name, dtype, shape)
        for level, bounds in enumerate(found):
            self._split_alike(target, level, bounds)
        self.record(target, output)
        expected = idioms.shape_of(output)
        if target.kind == "classes":
            axis = target.axis % idioms.static_rank(output)
            expected = output.builder.vector(expected[:axis], expected[axis + 1 :])
        return self.sized(given, expected, fitted(output.shape), f"{target.name!r} does not fit {target.output!r}")

    def _levels(self, output: Value) -> list[Value]:
        """The offsets of an output, if it is ragged."""
        outputs = self.program.outputs
        name = next((name for name, value in outputs.items() if value is output), "")
        return [outputs[each].astype(dtypes.INT64) for each in names.of_levels(name, outputs)]

    def _ragged_rows(self, target: Target, inferred: dims.Dim, bounds: Value) -> dims.Dim:
        """A name for the rows of a ragged target, which tells a Trainer what else is split as the target is."""
        inputs, bounds = self.program.builder.inputs, origin(bounds)
        owner = names.owner(str(bounds.name), inputs)
        if owner is not None and names.of_levels(owner, inputs)[-1] == bounds.name:
            inferred = (inputs[owner].shape or (inferred,))[0]
        return Symbol(f"{target.name}.rows") if isinstance(inferred, Symbol) and "?" in inferred.name else inferred

    def _split_alike(self, target: Target, level: int, expected: Value) -> None:
        """Add a level to the target. Equal totals would not show that its rows meet the right ones."""
        name = names.of_level(target.name, level)
        given = self.input(name, dtypes.INT64, (dims.fresh("input"),))
        complaint = f"{name!r} does not fit the sequences of {target.output!r}"
        given = self.sized(given, idioms.shape_of(expected), expected.shape, complaint)
        message = (
            literal(f"{target.name!r} is split unlike {target.output!r}: {name}")
            + "[{index}] is {found:.0f}, not {other:.0f}. Each sequence needs one target for each of its rows."
        )
        self.checks.append(ValueCheck(message, ~given.equal(expected), given, expected))

    def sized(self, given: Value, expected: Value, shape: Shape | None, complaint: str) -> Value:
        """`given`, but the run fails if it has another shape. ONNX Runtime does not compare named sizes."""
        opaque = given.builder.node("Identity", [given]).output
        opaque.shape = None if given.rank is None else dims.unknown(given.rank)
        message = f"{SHAPE_COMPLAINT}{complaint}, and is never broadcast"
        sizes = idioms.shape_of(opaque)
        wrong = ~sizes.equal(expected)
        detail = ": axis {index} has size {found:.0f}, not {other:.0f}."
        self.checks.append(ValueCheck(literal(message) + detail, wrong, sizes, expected))  # a CUDA node cannot fail
        checked = idioms.require(opaque, wrong, message)
        checked.shape = shape
        return checked
