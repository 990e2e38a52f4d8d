"""Single nodes that exercise the attributes and input forms which ONNX's own tests leave out."""

import itertools
import os
from dataclasses import dataclass, field

import numpy as np
import onnx

MS = "com.microsoft"
_random = np.random.default_rng(int(os.environ.get("ORT_OPS_SEED", 0)))  # another seed draws other attributes


@dataclass
class Sample:
    op: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    opset: int = 18
    domain: str = ""
    fixed: tuple = ()  # float inputs that are settings
    unchecked: tuple = ()  # outputs that are left blank
    always_static: tuple = ()  # inputs whose shape ONNX Runtime insists on knowing
    needs_rank: bool = False

    def __str__(self):
        settings = ",".join(f"{name}={value}" for name, value in self.attributes.items())
        shapes = "".join(str(list(array.shape)) for array in self.inputs if array is not None)
        return f"{self.op}{self.opset}{shapes}{settings}".replace(" ", "")

    def build(self, shapes):
        """The model, its feeds and what to differentiate by.

        With "static" shapes every setting is a constant; with "dynamic" or "unknown" they arrive at run time.
        """
        helper, given = onnx.helper, {f"in{i}": array for i, array in enumerate(self.inputs) if array is not None}
        wrt = [name for name, array in given.items() if array.dtype.kind == "f" and int(name[2:]) not in self.fixed]
        feeds = {name: array for name, array in given.items() if name in wrt or shapes != "static"}

        def declared(name, array):
            if (
                shapes == "static"
                or int(name[2:]) in self.always_static
                or (name not in wrt and array.ndim < 2 and self.needs_rank)
            ):
                return array.shape
            return [None] * array.ndim if shapes == "dynamic" else None

        outputs = ["" if index in self.unchecked else f"out{index}" for index in range(self.outputs)]
        names = [name if name in given else "" for name in (f"in{index}" for index in range(len(self.inputs)))]
        graph = helper.make_graph(
            [helper.make_node(self.op, names, outputs, domain=self.domain, **self.attributes)],
            "sample",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), declared(name, array))
                for name, array in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs if name],
            [onnx.numpy_helper.from_array(array, name) for name, array in given.items() if name not in feeds],
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MS, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds, wrt


def x(*shape):
    return _random.normal(size=shape).astype(np.float32)


def positive(*shape):
    return _random.uniform(0.5, 2, size=shape).astype(np.float32)


def f(values):
    return np.array(values, np.float32)


def i(values, dtype=np.int64):
    return np.array(values, dtype)


def pick(*options):
    return options[_random.integers(len(options))]


def integers(low, high, count):
    return _random.integers(low, high + 1, count).tolist()


def _arithmetic():
    for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Pow"):
        for a, b in [((2, 1, 3), (4, 1)), ((), (2, 3)), ((1, 3), (1, 3))]:
            yield Sample(op, [positive(*a), positive(*b)])
    yield Sample("Pow", [x(2, 3), i([3, 0, 2])])
    yield Sample("Pow", [positive(3), positive(1).astype(np.float64)])
    for op in ("Sum", "Mean", "Max"):
        yield Sample(op, [x(2, 3), x(3), x(2, 1)])
    yield Sample("Mod", [x(2, 3) * 5, positive(3)], {"fmod": 1})
    yield Sample("Where", [i([[1], [0]], bool), x(3), x()])
    yield Sample("PRelu", [x(2, 3, 2), x(3, 1)])
    for low, high in [(f(-0.5), f(0.4)), (None, f(0.3)), (f(0.1), None), (f(0.5), f(-0.5))]:
        yield Sample("Clip", [x(3, 4), low, high])
    yield Sample("Clip", [x(3, 4)], {"min": -0.3, "max": 0.6}, opset=9)
    yield Sample("Dropout", [x(3, 4), f(0.25), np.array(True)], {"seed": 3}, fixed=(1,))
    yield Sample("Dropout", [x(3, 4)], {"ratio": 0.3}, opset=11)
    for op in "Tanh Sigmoid Erf Exp Sin Softplus Softsign Mish HardSwish Elu Selu Celu Atan Asinh".split():
        yield Sample(op, [x(7) * 2])
    yield Sample("Gelu", [x(5)], {"approximate": "tanh"}, opset=20)


def _products():
    for a, b in [((3,), (3,)), ((3,), (3, 2)), ((2, 3), (3,)), ((3,), (2, 3, 2)), ((2, 2, 3), (3,))]:
        yield Sample("MatMul", [x(*a), x(*b)])
    for a, b in [((2, 1, 2, 3), (3, 3, 2)), ((2, 3), (2, 3, 2)), ((2, 2, 3), (3, 4))]:
        yield Sample("MatMul", [x(*a), x(*b)])
    for flip_a, flip_b in itertools.product((0, 1), repeat=2):
        a, b = x(*(2, 3)[:: 1 - 2 * flip_a]), x(*(3, 4)[:: 1 - 2 * flip_b])
        yield Sample(
            "Gemm", [a, b, x(*pick((), (2, 1), (4,)))], {"transA": flip_a, "transB": flip_b, "alpha": 0.5, "beta": 2.0}
        )
    yield Sample("Det", [np.stack([x(3, 3), f([[1, 2, 3], [2, 4, 6], [0, 1, 5]])])])
    for equation, shapes in {
        "ij,jk": [(2, 3), (3, 2)],
        "bji": [(2, 3, 2)],
        "ii": [(3, 3)],
        "iji->j": [(2, 3, 2)],
        "...ii->...i": [(2, 3, 3)],
        "ab,cd->ad": [(2, 3), (2, 2)],
        "...ij,...jk->...ik": [(2, 1, 2, 3), (1, 3, 3, 2)],
        "ij,ij->i": [(2, 1), (2, 3)],
        "ij,ij->": [(2, 3), (1, 3)],
        "aB,Bc,c->a": [(2, 3), (3, 2), (2,)],
        ",i->i": [(), (3,)],
        "i...,i...": [(2, 3), (2, 3)],
    }.items():
        yield Sample("Einsum", [x(*shape) for shape in shapes], {"equation": equation}, needs_rank="..." in equation)


def _reductions():
    for kind in "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare".split():
        op = f"Reduce{kind}"
        yield Sample(op, [positive(2, 3, 2), i([-1, 0])], {"keepdims": 0})
        yield Sample(op, [positive(2, 3)], {"keepdims": pick(0, 1)})
        yield Sample(op, [positive(2, 3), i([])], {"noop_with_empty_axes": pick(0, 1), "keepdims": 0})
        yield Sample(op, [positive(2, 3, 2)], {"axes": [1], "keepdims": 0}, opset=11)
    yield Sample("ReduceProd", [f([[2, 0, 3], [0, 0, 4], [1, 2, 3]]), i([1])])
    for op, opset, axis in itertools.product(("Softmax", "LogSoftmax"), (11, 13), (1, -1)):
        yield Sample(op, [x(2, 3, 2)], {"axis": axis}, opset=opset)
    for exclusive, reverse in itertools.product((0, 1), repeat=2):
        attributes = {"exclusive": exclusive, "reverse": reverse}
        yield Sample("CumSum", [x(2, 4), i(-1)], attributes)
        yield Sample("CumProd", [f([[2, 0, 3, 0, 2], [1, 2, 3, 0.5, 2]]), i(1)], attributes, opset=26)


def _layout():
    yield Sample("Reshape", [x(2, 3, 2), i([0, -1])])
    yield Sample("Squeeze", [x(1, 3, 1)], opset=11)
    yield Sample("Unsqueeze", [x(3)], {"axes": [-1, 0]}, opset=11)
    yield Sample("Transpose", [x(2, 3, 4)], {"perm": [1, 2, 0]})
    yield Sample("Transpose", [x(2, 3, 4)])
    yield Sample("Expand", [x(3, 1), i([2, 1, 2])])
    yield Sample("Tile", [x(2, 1, 2), i([2, 3, 1])])
    yield Sample("Concat", [x(2, 1), x(2, 0), x(2, 3)], {"axis": -1})
    yield Sample("Split", [x(2, 5)], {"axis": 1, "num_outputs": 3}, outputs=3)
    yield Sample("Split", [x(4, 2)], outputs=2, opset=13)
    yield Sample("Split", [x(4, 2)], {"split": [1, 3]}, outputs=2, opset=11)
    yield Sample("Slice", [x(4, 5)], {"starts": [1], "ends": [-1], "axes": [1]}, opset=9)
    yield Sample("Slice", [x(4, 5), i([1, -9], np.int32), i([3, 2], np.int32)])
    for _ in range(12):
        steps = pick(None, i([1, 1]), i([pick(-2, -1, 2), pick(1, 3, -3)]))
        yield Sample("Slice", [x(4, 2, 5), i(integers(-7, 3, 2)), i(integers(-7, 7, 2)), i([-1, 0]), steps])
    for mode in ("constant", "edge", "reflect", "wrap"):
        value = x() if mode == "constant" else None
        yield Sample("Pad", [x(3, 4), i([1, 2, 2, 0]), value], {"mode": mode}, opset=19)
        yield Sample("Pad", [x(2, 5), i([-1, 2]), value, i([-1])], {"mode": mode}, opset=19)
    yield Sample("Pad", [x(3, 2)], {"pads": [1, 0, 0, 2], "value": 1.5}, opset=10)
    yield Sample("CenterCropPad", [x(5, 2, 3), i([2, 6])], {"axes": [0, -1]})
    yield Sample("Trilu", [x(2, 3, 4), i(-1)], {"upper": 0})
    for mode in ("DCR", "CRD"):
        yield Sample("DepthToSpace", [x(1, 8, 2, 1)], {"blocksize": 2, "mode": mode})
    yield Sample("SpaceToDepth", [x(1, 2, 4, 2)], {"blocksize": 2})
    yield Sample("OneHot", [i([0, 2, -1]), i(3), x(2)], {"axis": 0})


def _indexing():
    for indices, axis in [
        (i([[1, 1], [-1, 0]]), 0),
        (i([2, 2, -3], np.int32), 1),
        (i(-1), 1),
        (i([1, 0, 1]), -1),
        (i(0), -2),
    ]:
        yield Sample("Gather", [x(2, 3, 2), indices], {"axis": axis})
    yield Sample("GatherElements", [x(3, 4), i([[0, -1], [0, 2], [0, 2], [1, 1]])], {"axis": -2})
    yield Sample("GatherND", [x(2, 3, 2), i([[1, -1], [1, 2], [0, 0]])])
    yield Sample("GatherND", [x(2, 3, 2), i([[[1], [1]], [[0], [2]]])], {"batch_dims": 1})
    yield Sample("TopK", [x(4, 3), i([2])], {"axis": 0, "largest": 0}, outputs=2)
    yield Sample("TopK", [x(2, 4)], {"k": 2}, outputs=2, opset=9)
    yield Sample("Compress", [x(3, 2), i([1, 0, 1], bool)], {"axis": 0})
    for reduction in ("none", "add", "mul", "max", "min"):
        updates = x(2, 3) * (f([[1, 0, 1], [0, 0, 1]]) if reduction == "mul" else 1)
        yield Sample(
            "ScatterElements", [x(2, 4), i([[1, 1, -1], [0, 0, 0]]), updates], {"axis": 1, "reduction": reduction}
        )
        rows = i([[2], [0], [1 if reduction == "none" else -1]])
        yield Sample("ScatterND", [x(3, 2), rows, x(3, 2)], {"reduction": reduction})


def _windows():
    for op in ["Conv", "ConvTranspose"] * 20 + ["MaxPool", "AveragePool", "LpPool"] * 12:
        rank = pick(1, 2, 2, 3)
        kernel, strides, dilations = integers(1, 3, rank), integers(1, 3, rank), integers(1, 2, rank)
        attributes = {
            "strides": strides,
            "auto_pad": pick("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
        }
        if attributes["auto_pad"] == "NOTSET":
            pads = [pick(*range(size)) for size in kernel * 2]
            attributes.update(pads=pick(pads, pads[:rank] * 2), dilations=dilations)
        elif op != "ConvTranspose":  # a SAME stride that outruns the kernel is refused
            strides = attributes["strides"] = [
                min(stride, size + (op == "Conv")) for stride, size in zip(strides, kernel, strict=True)
            ]
        sizes = integers(3, 4, rank) if op == "ConvTranspose" else integers(5, 7, rank)
        if op.startswith("Conv"):
            groups = attributes["group"] = pick(1, 2)
            attributes["kernel_shape"] = kernel
            if op == "ConvTranspose" and pick(0, 1):
                attributes["output_padding"] = [pick(*range(stride)) for stride in strides]
            elif op == "ConvTranspose" and attributes["auto_pad"] == "NOTSET" and pick(0, 1):
                whole = [
                    (n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(sizes, strides, kernel, dilations, strict=True)
                ]
                attributes["output_shape"] = [size - pick(0, 1, 2) for size in whole]
                del attributes["pads"]
            weights, channels = x(2 * groups, 3, *kernel), (3, 2) if op == "Conv" else (2, 3)
            inputs = [x(2, channels[0] * groups, *sizes), weights, pick(None, x(channels[1] * groups))]
        else:
            attributes.update(kernel_shape=kernel, ceil_mode=pick(0, 1) * (attributes["auto_pad"] == "NOTSET"))
            extra = {"MaxPool": ("storage_order", pick(0, 0, 1)), "AveragePool": ("count_include_pad", pick(0, 1))}
            attributes.update([extra.get(op, ("p", pick(1, 2, 3)))])
            inputs = [x(2, 2, *sizes)]
        yield Sample(op, inputs, attributes, opset=19)
    for op, attributes in [("GlobalAveragePool", {}), ("GlobalMaxPool", {}), ("GlobalLpPool", {"p": 3})]:
        yield Sample(op, [x(2, 2, 3, 2)], attributes)
    yield Sample("MaxUnpool", [x(1, 1, 2, 2), i([[[[5, 5], [8, 0]]]])], {"kernel_shape": [2, 2]})
    yield Sample(
        "Col2Im", [x(1, 8, 6), i([4, 4]), i([2, 2])], {"strides": [2, 1], "pads": [0, 0, 1, 0]}, needs_rank=True
    )


def _resizing():
    transforms = (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    )
    for mode, transform, by_sizes in itertools.product(("nearest", "linear", "cubic"), transforms, (0, 1)):
        attributes = {"mode": mode, "coordinate_transformation_mode": transform}
        if mode == "nearest":
            attributes["nearest_mode"] = pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        else:
            attributes["antialias"] = pick(0, 0, 1)
        if mode == "cubic":
            attributes.update(exclude_outside=pick(0, 1), cubic_coeff_a=pick(-0.5, -0.75))
        roi = f([0, 0, 0.13, -0.21, 1, 1, 0.83, 1.17]) if transform == "tf_crop_and_resize" else None
        sizes = (
            [None, i([1, 2, pick(1, 3, 5, 8), pick(2, 7, 9)])]
            if by_sizes
            else [f([1, 1, pick(0.5, 1.1, 2), pick(0.35, 1.7)])]
        )
        yield Sample("Resize", [x(1, 2, 5, 7), roi, *sizes], attributes, opset=19, fixed=(1, 2), needs_rank=True)
    for policy in ("not_larger", "not_smaller"):
        attributes = {"mode": "linear", "axes": [3, 2], "keep_aspect_ratio_policy": policy}
        yield Sample("Resize", [x(1, 1, 3, 5), None, None, i([7, 7])], attributes, needs_rank=True)
    for shape, scales in [
        ((1, 2, 30), [1, 1, 0.3]),
        ((1, 1, 2, 3, 2), [1, 1, 2, 1.5, 2]),
        ((1, 3, 2, 2), [1, 2, 2, 1]),
        ((3, 4), [2, 0.5]),
    ]:
        yield Sample("Resize", [x(*shape), None, f(scales)], {"mode": "linear"}, fixed=(2,), needs_rank=True)
    yield Sample("Resize", [x(2, 3, 2), None, f([2, 0.7, 3])], fixed=(2,), needs_rank=True)
    yield Sample("Resize", [x(1, 1, 3, 2), f([]), f([]), i([1, 1, 5, 5])], opset=11, fixed=(1, 2), needs_rank=True)
    for op, opset, scales in [("Resize", 10, [1, 1, 0.6, 1.5]), ("Upsample", 9, [1, 1, 2, 1.5])]:
        for mode in ("nearest", "linear"):
            yield Sample(op, [x(1, 1, 5, 4), f(scales)], {"mode": mode}, opset=opset, fixed=(1,), needs_rank=True)


def _sampling():
    for mode, padding, aligned in itertools.product(
        ("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    ):
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
        yield Sample("GridSample", [x(2, 2, 3, 4), x(2, 2, 3, 2) * 1.5], attributes, opset=20, needs_rank=True)
    yield Sample("GridSample", [x(1, 2, 3, 2, 4), x(1, 2, 2, 1, 3)], opset=20, needs_rank=True)
    yield Sample("GridSample", [x(1, 1, 3, 3), x(1, 2, 2, 2)], {"mode": "bicubic"}, opset=16, needs_rank=True)
    yield Sample("AffineGrid", [x(2, 2, 3), i([2, 1, 3, 2])], opset=20, needs_rank=True)
    boxes = f([[0.3, 0.6, 5.1, 3.2], [-1.4, 2.2, 2.3, 7.9], [2.1, 2.2, 2.4, 2.7]])
    for mode, ratio, opset in [("avg", 0, 16), ("avg", 2, 10), ("max", 2, 16), ("max", 0, 10)]:
        attributes = {
            "mode": mode,
            "sampling_ratio": ratio,
            "output_height": 2,
            "output_width": 3,
            "spatial_scale": 0.9,
        }
        yield Sample(
            "RoiAlign", [x(2, 2, 5, 6), boxes, i([1, 0, 1])], attributes, opset=opset, fixed=(1,) * (mode == "max")
        )
    yield Sample("MaxRoiPool", [x(2, 2, 5, 6), np.insert(boxes, 0, [1, 0, 1], 1)], {"pooled_shape": [2, 3]})
    attributes = {"group": 2, "offset_group": 2, "pads": [1, 0, 0, 1], "strides": [2, 1]}
    yield Sample(
        "DeformConv", [x(2, 4, 3, 3), x(2, 2, 2, 2), x(2, 16, 2, 3), x(2), x(2, 8, 2, 3)], attributes, opset=19
    )


def _normalisations():
    yield Sample("LayerNormalization", [x(2, 2, 5), x(5)])
    yield Sample("LayerNormalization", [x(2, 3, 2), x(3, 2), x(3, 2)], {"axis": 1, "epsilon": 0.1}, outputs=3)
    yield Sample("LayerNormalization", [x(2, 4), x(4), x(4)], outputs=3, unchecked=(1,))
    yield Sample("RMSNormalization", [x(2, 3, 2), x(3, 2)], {"axis": -2}, opset=23)
    yield Sample("SimplifiedLayerNormalization", [x(2, 4), x(4)], {"epsilon": 0.01, "axis": -1, "stash_type": 1})
    yield Sample("InstanceNormalization", [x(2, 3, 4), x(3), x(3)])
    yield Sample("GroupNormalization", [x(2, 4, 2, 2), x(4), x(4)], {"num_groups": 2}, opset=21)
    yield Sample("BatchNormalization", [x(3, 2), x(2), x(2), x(2), positive(2)], opset=11)
    attributes = {"training_mode": 1, "momentum": 0.7}
    yield Sample(
        "BatchNormalization",
        [x(3, 2, 2), x(2), x(2), x(2), positive(2)],
        attributes,
        outputs=3,
        fixed=(3, 4),
    )
    yield Sample("LpNormalization", [x(3, 2)], {"axis": 0, "p": 1})
    yield Sample("LRN", [x(1, 5, 2, 2)], {"size": 3, "alpha": 2.0})
    yield Sample("MeanVarianceNormalization", [x(2, 2, 3, 1)])
    for op, reduction in itertools.product(("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"), ("mean", "none")):
        inputs = [x(2, 3, 2), i([[0, -100], [2, 2]]), positive(3)]
        yield Sample(op, inputs, {"reduction": reduction, "ignore_index": -100}, opset=13)


def _recurrent():
    for op, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]:
        outputs, count = 3 if op == "LSTM" else 2, {"RNN": 1, "GRU": 2, "LSTM": 3}[op]
        variants = [{}, {"direction": "bidirectional"}, {"direction": "reverse", "clip": 0.8}]
        variants += {"RNN": [], "GRU": [{"linear_before_reset": 1}], "LSTM": [{"input_forget": 1}]}[op]
        chosen = ["HardSigmoid", "ScaledTanh", "Softsign"][:count]
        variants.append({"activations": chosen, "activation_alpha": [0.3, 1.2], "activation_beta": [0.4, 0.7]})
        for name in ("ThresholdedRelu", "Affine", "ScaledTanh"):  # with no alpha, for which ONNX Runtime takes 0
            variants.append({"activations": [name, "Tanh", "Tanh"][:count]})
        for variant in variants:
            ways = 2 if variant.get("direction") == "bidirectional" else 1
            inputs = [x(3, 3, 2), x(ways, gates * 2, 2), x(ways, gates * 2, 2)]
            if variant:
                inputs += [x(ways, gates * 4), i([3, 1, 0], np.int32), x(ways, 3, 2)]
                inputs += [x(ways, 3, 2), x(ways, 6)] * (op == "LSTM")
            yield Sample(op, inputs, {"hidden_size": 2, **variant}, outputs=outputs, opset=14)


def _signals():
    for inverse, onesided, parts, length in [
        (0, 0, 2, 7),
        (0, 1, 1, 4),
        (0, 1, 1, None),
        (1, 0, 2, 3),
        (1, 0, 1, None),
        (1, 1, 2, None),
        (1, 1, 2, 9),
    ]:
        given = None if length is None else i(length)
        yield Sample("DFT", [x(2, 5, 2, parts), given, i(-3)], {"inverse": inverse, "onesided": onesided}, opset=20)
    yield Sample("DFT", [x(1, 4, 3, 1)], {"axis": 2}, opset=17)
    yield Sample("STFT", [x(2, 9, 1), i(2), x(4)], opset=17)


def _attention():
    q, kv = (2, 4, 2, 2), (2, 2, 3, 2)
    for attributes, mask in [
        ({"is_causal": 1}, None),
        ({"softcap": 1.5, "scale": 0.7}, x(2, 3)),
        ({}, i([[1, 0, 1], [0, 0, 0]], bool)),
    ]:
        for opset in (23, 24):
            yield Sample("Attention", [x(*q), x(*kv), x(*kv), mask], attributes, opset=opset, needs_rank=True)
    yield Sample(
        "RotaryEmbedding",
        [x(2, 2, 3, 4), x(5, 2), x(5, 2), i([[0, 1, 2], [4, 4, 1]])],
        {"interleaved": 1},
        opset=23,
        needs_rank=True,
    )


def _fusions():
    def fused(op, inputs, attributes=(), **more):
        return Sample(op, inputs, dict(attributes), domain=MS, **more)

    yield from (fused(op, [x(2, 3)]) for op in ("Gelu", "FastGelu", "QuickGelu"))
    yield from (fused(op, [x(2, 3), x(3)]) for op in ("BiasGelu", "FastGelu"))
    yield fused("SkipLayerNormalization", [x(2, 2, 4), x(2, 4), x(4)])
    yield fused("SkipLayerNormalization", [x(2, 2, 4), x(2, 2, 4), x(4), x(4), x(4)], outputs=4, unchecked=(1, 2))
    yield fused(
        "SkipSimplifiedLayerNormalization",
        [x(2, 2, 4), x(2, 2, 4), x(4), x(4)],
        {"epsilon": 0.1},
        outputs=4,
        unchecked=(1, 2),
    )
    tokens = i([[0, 3, 3], [1, 2, 0]], np.int32)
    yield fused(
        "EmbedLayerNormalization",
        [tokens, tokens % 2, x(4, 4), x(5, 4), x(2, 4), x(4), x(4)],
        outputs=3,
        always_static=(2, 3, 4, 5, 6),
    )
    yield fused("FusedMatMul", [x(2, 3, 2), x(4, 3)], {"transA": 1, "transB": 1, "alpha": 0.5})
    yield fused(
        "FusedMatMul", [x(4, 2, 3), x(5, 2, 3)], {"transBatchA": 1, "transBatchB": 1, "transB": 1}, needs_rank=True
    )
    yield fused("FusedGemm", [x(2, 3), x(3, 2), x(2)], {"activation": "LeakyRelu", "activation_alpha": 0.2})
    yield fused(
        "FusedConv",
        [x(1, 2, 4, 4), x(2, 2, 2, 2), x(2)],
        {"activation": "Clip", "activation_params": [-1.0, 2.0], "strides": [1, 1]},
    )
    keys = i([[1, 1, 0], [0, 0, 0]], np.int32)
    for mask in (
        None,
        keys,
        i([2, 3], np.int32),
        i([3, 2, 1, 0], np.int32),
        np.stack([keys | 1, keys | 1, keys[[0, 0]]], 1),
    ):
        scale = 1 if mask is not keys else 1e-3  # -10000 on a whole row leaves float32 few digits
        attributes = {"num_heads": 2, "mask_filter_value": -10000.0 * scale, "unidirectional": int(mask is None)}
        yield fused("Attention", [x(2, 3, 4), x(4, 12), x(12), mask], attributes, needs_rank=True)
    attributes = {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 6], "scale": 0.3}
    yield fused("Attention", [x(2, 3, 4), x(4, 14), x(14), None, None, x(1, 2, 3, 3)], attributes)
    yield fused(
        "Attention",
        [x(1, 2, 4), x(4, 12), x(12), None, x(2, 1, 2, 3, 2)],
        {"num_heads": 2, "unidirectional": 1},
        outputs=2,
    )
    yield fused(
        "MultiHeadAttention",
        [x(2, 2, 4), x(2, 3, 4), x(2, 3, 6), x(14), keys[[0, 0]], x(2, 1, 2, 3)],
        {"num_heads": 2},
        needs_rank=True,
    )
    inputs = [x(1, 2, 4), x(1, 2, 4), x(1, 2, 4), None, None, None, x(1, 2, 3, 2), x(1, 2, 3, 2)]
    yield fused("MultiHeadAttention", inputs, {"num_heads": 2, "unidirectional": 1}, outputs=3, needs_rank=True)
    yield fused("RotaryEmbedding", [x(2, 3, 8), i([1]), x(5, 2), x(5, 2)], needs_rank=True)
    attributes = {"interleaved": 1, "rotary_embedding_dim": 4, "num_heads": 2}
    yield fused("RotaryEmbedding", [x(1, 2, 3, 6), i([[0, 4, 2]]), x(5, 2), x(5, 2)], attributes, needs_rank=True)


def _quantised():
    def bytes_(*shape):
        return _random.integers(0, 256, shape).astype(np.uint8)

    for bits, zero_points in [(4, None), (4, bytes_(2, 2)), (4, x(2, 3)), (8, bytes_(2, 3)), (2, None)]:
        inputs = [x(2, 40), bytes_(2, 3, 2 * bits), positive(2, 3) / 2**bits, zero_points, None, x(2)]
        yield Sample(
            "MatMulNBits", inputs, {"K": 40, "N": 2, "bits": bits, "block_size": 16}, domain=MS, always_static=(5,)
        )
    yield Sample("DequantizeLinear", [bytes_(2, 3), positive(), bytes_()])
    yield Sample("DequantizeLinear", [bytes_(2, 3), positive(2), bytes_(2)], {"axis": 0})
    yield Sample("DequantizeLinear", [bytes_(2, 5), positive(2, 3)], {"block_size": 2}, opset=21)


_FAMILIES = (
    _arithmetic,
    _products,
    _reductions,
    _layout,
    _indexing,
    _windows,
    _resizing,
    _sampling,
    _normalisations,
    _recurrent,
    _signals,
    _attention,
    _fusions,
    _quantised,
)
SAMPLES = [sample for family in _FAMILIES for sample in family()]
