"""Inputs that claim more than they hold, or pass a limit. Run as a program, it tries each under a cap on memory."""

import io
import json
import resource
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
from onnx import TensorProto, helper

import ort_ops
from ort_ops.cli import numeric
from ort_ops.testing.made_up import made_up_feeds
from tests.helpers import linear, trainer
from tests.support import parse

HUGE = 10**11
CASES = {}  # by name: a function of a folder, and the message that it must raise


def model_with(nodes, functions=""):
    """Its output depends on the value `big`, which the nodes make."""
    rest = "f = Cast<to = 1>(big) s = ReduceSum<keepdims = 0>(f) m = Mul(x, w) y = Add(m, s)"
    return parse(f"g(float[n,2] x) => (float[n,2] y) <float[2] w = {{1, 2}}> {{ {nodes} {rest} }} {functions}", local=1)


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>() "


def scalars(**values):
    return "".join(f"{name} = Constant<value_int = {value}>() " for name, value in values.items())


def function(name, body, attributes=""):
    return f'<domain: "local", opset_import: ["": 18, "local": 1]> {name} {attributes} (a) => (b) {{ {body} }}\n'


def branch(nodes, output):
    return f"t() => (float[2] {output}) {{ {nodes} }}"


def nested_ifs(depth):
    model = model_with("c = Constant<value = bool {1}>() big = Identity(w)")
    node = model.graph.node[1]
    for level in range(depth):
        node.op_type, node.input[0] = "If", "c"
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = name
            graph.output.append(helper.make_tensor_value_info(f"{name}{level}", TensorProto.FLOAT, [2]))
            inner = graph.node.add(op_type="Neg", input=["w"], output=[f"{name}{level}"])
        node = inner
    return model


def nested_loops(depth):
    nodes = f"v{depth} = Identity(w)"
    for n in reversed(range(depth)):
        ports = f"(int64 i{n}, bool c{n}, float[?] a{n}) => (bool d{n}, float[?] r{n})"
        body = f"d{n} = Identity(c{n}) {nodes} r{n} = Concat<axis = 0>(a{n}, v{n + 1})"
        nodes = f"v{n} = Loop<body = b{ports} {{ {body} }}>(once, yes, w)"
    return model_with(f"{scalars(once=1)} yes = Constant<value = bool {{1}}>() {nodes} big = Identity(v0)")


def chain_of_calls(depth, calls):
    bodies = [calls.replace("NEXT", f"local.f{level + 1}") for level in range(depth - 1)] + ["b = Neg(a)"]
    return model_with("big = local.f0(w)", "".join(function(f"f{n}", body) for n, body in enumerate(bodies)))


def doubling_through_subgraphs():
    twice = "c = Constant<value = bool {1}>() b = If<then_branch: graph = @g, else_branch: graph = @g>(c)"
    inner = "k = Constant<value = float[2] {1, 2}>() p = NEXT(k) q = NEXT(p)"
    model = chain_of_calls(12, f"b = local.twice<g = {branch(inner, 'q')}>(a)")
    model.functions.extend(model_with("", function("twice", twice, "<g>")).functions)
    return model


def holding(place, **fields):
    tensor = TensorProto(**{"name": "big", "data_type": TensorProto.FLOAT, **fields})
    if place == "initializer":
        (model := model_with("")).graph.initializer.append(tensor)
    elif place == "subgraph":
        (model := nested_ifs(1)).graph.node[1].attribute[0].g.initializer.append(tensor)
    elif place == "constant":
        (model := model_with(ints("big", 1))).graph.node[0].attribute[0].CopyFrom(
            helper.make_attribute("value", tensor)
        )
    else:
        model = model_with("big = local.f(w)", function("f", ints("b", 1)))
        model.functions[0].node[0].attribute[0].CopyFrom(helper.make_attribute("value", tensor))
    return model


def external(dims, **entries):
    listed = [{"key": key, "value": str(value)} for key, value in {"location": "weights", **entries}.items()]
    return holding("initializer", dims=dims, data_location=TensorProto.EXTERNAL, external_data=listed)


def sparse(place):
    values, indices = (onnx.numpy_helper.from_array(np.ones(1, kind), "sparse") for kind in ("f", "q"))
    tensor, model = helper.make_sparse_tensor(values, indices, [HUGE]), nested_ifs(1)
    if place == "subgraph":
        model.graph.node[1].attribute[0].g.sparse_initializer.append(tensor)
    else:
        model.graph.node.append(helper.make_node("Constant", [], ["sparse"], sparse_value=tensor))
    return model


USES = {"grad": ort_ops.grad, "fuse": ort_ops.fuse, "train": partial(trainer, loss="mse")}
LOADS = {**USES, "lower": ort_ops.lower, "session": partial(ort_ops.session, backend="standard")}


def add_model(name, model, message, uses=LOADS):
    def attempt(use, folder):
        (folder / "weights").write_bytes(bytes(16))
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        use(folder / "model.onnx")

    CASES.update({f"{name}, {key}": (partial(attempt, use), message) for key, use in uses.items()})


for place in ("initializer", "subgraph", "constant", "function"):
    add_model(
        f"short {place}", holding(place, dims=[HUGE, 4], raw_data=bytes(16)), "1,600,000,000,000 bytes, but holds 16"
    )
for name, (model, message) in {
    "long": (holding("initializer", dims=[2], raw_data=bytes(16)), "takes 8 bytes, but holds 16"),
    "no data": (holding("initializer", dims=[3]), "takes 3 numbers, but holds 0"),
    "few floats": (holding("initializer", dims=[HUGE], float_data=[1]), "numbers, but holds 1"),
    "few strings": (holding("initializer", dims=[HUGE], data_type=8, string_data=[b"a"]), "strings, but holds 1"),
    "negative": (holding("initializer", dims=[-2, -2], raw_data=bytes(16)), r"declares the shape \[-2, -2\]"),
    "wrapping": (holding("initializer", dims=[2**32, 2**32], raw_data=b""), "but holds 0"),
    "hollow": (holding("initializer", dims=[HUGE, 0], data_type=7), "declares the shape"),
    "axes": (holding("initializer", dims=[1] * 65, raw_data=bytes(4)), "65 axes"),
    "type": (holding("initializer", dims=[4], data_type=999, raw_data=bytes(16)), "type 999"),
    "external shape": (external([HUGE, 4]), "is truncated"),
    "external length": (external([4], length=8), "takes 16 bytes, but holds 8"),
    "external offset": (external([4], offset=2**63), "is truncated"),
    "external negative offset": (external([2], offset=-8), "the offset '-8'"),
    "external name": (external([4], location="a" * 5000), "cannot be opened"),
    "sparse constant": (sparse("constant"), "sparse"),
    "sparse in a subgraph": (sparse("subgraph"), "sparse"),
    "subgraphs": (nested_ifs(40), "subgraphs more than 32 deep"),
    "recursion": (model_with("big = local.f(w)", function("f", "c = local.f(a) b = local.f(c)")), "calls itself"),
    "calls": (chain_of_calls(2000, "b = NEXT(a)"), "calls of functions more than 64 deep"),
    "doubling calls": (chain_of_calls(50, "c = NEXT(a) b = NEXT(c)"), "expand to [0-9,]+ nodes"),
    "doubling subgraphs": (doubling_through_subgraphs(), "hands a subgraph to a function"),
}.items():
    add_model(name, model, message)
for name, nodes in {
    "ConstantOfShape": ints("a", HUGE, 4) + "big = ConstantOfShape(a)",
    "Range": scalars(a=0, b=HUGE, c=1) + "big = Range(a, b, c)",
    "Expand": ints("a", 2**32, 2**32) + scalars(b=1) + "big = Expand(b, a)",
    "hollow Expand": ints("a", HUGE, 0) + scalars(b=1) + "big = Expand(b, a)",
    "Tile": ints("a", HUGE) + "big = Tile(w, a)",
}.items():
    add_model(name, model_with(nodes), "the limit for a constant", USES)
add_model(
    "endless Range", model_with(scalars(a=-(2**62), b=2**62, c=1) + "big = Range(a, b, c)"), "exceeds int64", USES
)
add_model("loops", nested_loops(25), "loops more than 8 deep", USES)
SQUARES = scalars(v0=3) + "".join(f"v{n + 1} = Mul(v{n}, v{n}) " for n in range(60)) + "big = Identity(v60)"
add_model("squares", model_with(SQUARES), "^accepted$", USES)
CASES["subgraphs in memory"] = (lambda _: ort_ops.grad(nested_ifs(2000)), "subgraphs more than 32 deep")


def add_data(name, write, message):
    def attempt(folder):
        write(folder / "data")
        trainer(linear(), loss="mse").evaluate(folder / "data")

    CASES[name] = (attempt, message)


def npz(path, shape, by_column=False, held=16, claimed=None):
    member = io.BytesIO()
    np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": by_column, "shape": shape})
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("x.npy", "target.npy"):
            archive.writestr(name, member.getvalue() + bytes(held))
            if claimed:
                entry = archive.getinfo(name)
                entry.file_size = entry.compress_size = member.tell() + claimed


def npz_with_long_header(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + b" " * 10**5)
        archive.getinfo("x.npy").file_size = archive.getinfo("x.npy").compress_size = 2**33


def line_without_end(path):
    with open(path, "wb") as file:
        file.write(b"a,b,c,target\n" + b"1,2,3,4\n" * 1000 + "é".encode() * 2**18)
        file.truncate(2**33)  # sparse, so it takes no room


def deep_parquet(path):
    kind = pa.float32()
    for _ in range(200):
        kind = pa.list_(kind)
    pq.write_table(pa.table({"x": pa.array([[]], kind), "target": [1]}), path, store_schema=False)


add_data("npz rows", partial(npz, shape=(HUGE, 3)), "declares the shape .* but holds 16 bytes")
add_data("npz row", partial(npz, shape=(1, HUGE)), "but holds 16 bytes")
add_data("npz by column", partial(npz, shape=(HUGE, 3), by_column=True), "but holds 16 bytes")
add_data("npz negative", partial(npz, shape=(-2, -2)), r"declares the shape \[-2, -2\]")
add_data("npz hollow", partial(npz, shape=(HUGE, 0), held=0), "declares the shape")
add_data("npz directory", partial(npz, shape=(1, HUGE), claimed=4 * HUGE), "is truncated")
add_data("npz header", npz_with_long_header, "is truncated")
add_data("line", line_without_end, "more than 16,777,216 characters on line 1002")
add_data(
    "row",
    lambda path: path.write_text("a,b,c,target\n1,2,3,4\n" + f'"{"a" * 999}\n",' * 20_000),
    "characters on line 3",
)
add_data("cell", lambda path: path.write_text(f"a,b,c,target\n1,2,3,{'4' * 10**6}\n"), r"line 2 .*limit \(131072\)")
add_data("parquet", deep_parquet, "nests lists")
ENDLESS: list = []
ENDLESS += [ENDLESS, ENDLESS]
CASES["lists"] = (lambda _: trainer(linear(), loss="mse").step((ENDLESS, [1])), "more than 32 deep")
CASES["ragged lists"] = (lambda _: ort_ops.Ragged.from_lists([[], ENDLESS]), "more than 32 deep")


def made_up(_):
    (g := ort_ops.Builder()).input("x", "float32", [HUGE, 4])
    made_up_feeds(g)


def feeds(folder):
    npz(folder / "feeds", (HUGE, 3))
    numeric.run(linear(), folder / "feeds", None, [])


CASES |= {"made-up input": (made_up, "too large to make up"), "feeds": (feeds, "Cannot read")}


def outcome(attempt, folder):
    try:
        attempt(folder)
    except ort_ops.Error as error:
        return str(error)
    except Exception as error:
        return f"a bare {type(error).__name__}"
    return "accepted"


if __name__ == "__main__":
    with open("/proc/self/status") as status:
        used = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (300, 300))  # ends what would run for ever
    for name in sys.argv[2:] or CASES:
        print(json.dumps([name, outcome(CASES[name][0], Path(sys.argv[1]))]), flush=True)
