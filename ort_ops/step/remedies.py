"""What can still be done with a model in which no gradient reaches a weight."""

import onnx_ir

from ort_ops.passes.model import edits, layers

_NEW_HEAD = "train only a new head (add_head, --head)"


def remedy(model: onnx_ir.Model) -> str:
    """Advice that will work for this model."""
    nodes = list(edits.all_nodes(model))
    kinds = {node.op_type for node in nodes}
    has_adapters = bool(layers.layers_of(model)) and any("Quantize" in kind or kind == "MatMulNBits" for kind in kinds)
    is_static = any(kind.startswith("QLinear") or kind in ("QGemm", "DequantizeLinear") for kind in kinds)
    if is_static and not any(kind.startswith("DynamicQuantize") for kind in kinds):
        adapters = ", or adapters with `lora` (--lora)" * has_adapters
        return f"Train its integer weights with qat=True (--qat){adapters}, or {_NEW_HEAD}."
    if has_adapters:
        return f"Train adapters with `lora` (--lora) on the quantised model, or {_NEW_HEAD}, or use the float model."
    if any("Quantize" in kind for kind in kinds):
        return f"Train the float model and quantise it again, or {_NEW_HEAD}."
    for node in nodes:
        if node.domain == "ai.onnx.ml" and node.op_type.endswith(("Classifier", "Regressor", "Ensemble")):
            return (
                f"{node.op_type} keeps its numbers in attributes, which cannot train. Linear models can, "
                "and those that have initializers, such as scikit-learn's MLPClassifier."
            )
    return "Leave `lora` out if it is given, or name a constant in `trainable` to train it all the same."
