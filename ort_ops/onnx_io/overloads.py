"""Stops a runtime that ignores function overloads from using one variant of an operator for all.

ONNX Runtime before 1.27 takes the last function of a name, whatever overload a node asks for.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx_ir

from ort_ops.ir import INTERNAL_DOMAIN
from ort_ops.ir.table import OPERATORS

FIRST_RUNTIME_WITH_OVERLOADS = (1, 27)
_COMPLAINT = "ThisRuntimeIgnoresFunctionOverloads_UpgradeIt_OrLoadThePlugin_OrUse_ort_ops_lower"


def tripwires(functions: Iterable[onnx_ir.Function]) -> Iterator[onnx_ir.Function]:
    """For each operator with several variants, one more that no node asks for, and that cannot be loaded."""
    variants = defaultdict(list)
    for function in functions:
        variants[function.domain, function.name].append(function)
    for key, found in variants.items():
        if len(found) > 1:
            operator = OPERATORS[key]
            inputs, outputs = (
                [onnx_ir.Value(name=port.name) for port in ports] for ports in (operator.inputs, operator.outputs)
            )
            node = onnx_ir.Node(INTERNAL_DOMAIN, _COMPLAINT, inputs, outputs=outputs)
            imports = {**found[0].opset_imports, INTERNAL_DOMAIN: 1}
            graph = onnx_ir.Graph(inputs, outputs, nodes=[node], name=operator.name, opset_imports=imports)
            attributes = {name: each for function in found for name, each in function.attributes.items()}
            yield onnx_ir.Function(*key, "unsupported", graph=graph, attributes=list(attributes.values()))
