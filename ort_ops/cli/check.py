"""`ort-ops check`"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from ort_ops.autodiff.engine import Blocked
from ort_ops.cli import numeric, shared
from ort_ops.data.ports import cannot_feed
from ort_ops.errors import GradientError, ModelError, some
from ort_ops.ir import INTERNAL_DOMAIN, Value, all_nodes, dims, dtypes, live_nodes
from ort_ops.passes import globs
from ort_ops.passes.model.weights import Initializer
from ort_ops.passes.recognise import recognise
from ort_ops.step import backward, forward
from ort_ops.step.draft import Draft
from ort_ops.step.objective import Objective
from ort_ops.step.options import Options
from ort_ops.step.plan import Plan, make_plan


def add_to(commands: Any) -> None:
    summary = "show what would train and what blocks training, then test the gradients and back ends"
    parser = shared.command(commands, "check", summary, run)
    shared.add_selection(parser)
    parser.add_argument(
        "--numeric", action=argparse.BooleanOptionalAction, default=True, help="whether to run the tests"
    )
    parser.add_argument("--feeds", metavar="FILE.npz", help="inputs for the tests (default: made up)")


def _type(value: Value) -> str:
    return f"{dtypes.show(value.dtype)}{dims.show(value.shape)}"


def _users(entry: Initializer) -> str:
    names = (globs.node_names(node.name, node.op_type, node.metadata) or [node.op_type] for node, _ in entry.uses)
    return some((each[0] for each in names), 3)


def _weights(title: str, entries: Sequence[Initializer]) -> None:
    count = f"{len(entries)} tensor{'s' * (len(entries) != 1)}, {sum(entry.tensor.size for entry in entries):,} numbers"
    shared.print_section(f"{title}: {count}", ((entry.name, _type(entry.value), _users(entry)) for entry in entries))


def _fusions(plan: Plan, output: Value) -> None:
    g = plan.program.builder
    for entry in plan.trained:
        entry.value.known = None
    g.roots = {output}
    recognise(g)
    fused = Counter(node.op_type for node in g.nodes if node.domain == INTERNAL_DOMAIN and not node.aliased)
    shared.print_section("Fused operators", ((op_type, str(count)) for op_type, count in fused.items()))
    misses = defaultdict(list)
    for node in (node for node in g.nodes if node in g.remarks):
        misses[g.remarks[node].text].append(node.name or node.output.name or node.op_type)
    shared.print_section("Not fused, and so slower", ((some(names, 2), text) for text, names in misses.items()))


def _try_gradients(plan: Plan, options: Options, output: Value) -> tuple[list[Initializer], list[str]]:
    """The weights that a gradient would reach, and what stands in its way."""
    try:
        backward.require_weights(plan)
        if output.dtype not in dtypes.FLOATS:
            raise ModelError(
                f"The output {output.name!r} is {_type(output)}, which has no gradient. Choose another --output-name."
            )
        forward.enter_training_mode(Draft(plan, options))
        reached = backward.weight_gradients(plan, output)
        backward.explain_idle_weights(plan, reached, live_nodes(output.builder.nodes, [output])[1])
    except Blocked as error:
        return plan.trained, [*error.summary, "Remedy: --frozen for the weights before these nodes, or ort_ops.rule."]
    except (GradientError, ModelError) as error:
        return [], [str(error)]
    return [entry for entry in plan.trained if entry.name in reached], []


def run(arguments: argparse.Namespace) -> int:
    options = Options(loss=None, **shared.selection(arguments))
    plan = make_plan(arguments.model, options)
    g = plan.program.builder
    print(f"{arguments.model}: {len(plan.model.graph)} nodes, opset {plan.model.opset_imports.get('', 'none')}")
    shared.print_section(
        "Inputs", ((name, _type(value)) for name, value in g.inputs.items() if value not in g.initializers)
    )
    shared.print_section("Outputs", ((name, _type(value)) for name, value in plan.program.outputs.items()))
    kinds = [node.op_type for node in all_nodes(g.nodes)]
    output = Objective(plan.program, options.output).output(None)
    trained, obstacles = _try_gradients(plan, options, output)
    for name, value in g.inputs.items():
        if value.container is not None or value.dtype == dtypes.DataType.STRING:
            obstacles.append(cannot_feed(name))
    weights = [entry for entry in plan.initializers if entry.why_constant is None or entry in plan.trained]
    _weights("Would train", trained)
    _weights("Frozen", [entry for entry in weights if entry not in plan.trained])
    _weights("Not reached from the output", [entry for entry in plan.trained if entry not in trained])
    constants = (entry for entry in plan.initializers if entry not in weights)
    shared.print_section(
        "Constants", ((entry.name, _type(entry.value), str(entry.why_constant)) for entry in constants)
    )
    shared.print_section("Shared", ((entry.name, _users(entry)) for entry in weights if len(entry.uses) > 1))
    live = {"Dropout": kinds.count("Dropout") * options.dropout, "BatchNormalization": len(plan.batch_norms)}
    shared.print_section(
        "In training mode", ((kind, f"{n} of {kinds.count(kind)}") for kind, n in live.items() if kind in kinds)
    )
    _fusions(plan, output)
    shared.print_section("Warnings", ((warning,) for warning in plan.warnings))
    shared.print_section("Blocks training", ((obstacle,) for obstacle in obstacles))
    if obstacles:
        return 1
    print("\nNothing blocks training.")
    is_restated = plan.adaptation.language or any(entry.name not in plan.model.graph.initializers for entry in trained)
    if not arguments.numeric or is_restated:
        return 0
    return numeric.run(plan.sources[0], arguments.feeds, options.output, [entry.name for entry in trained])
