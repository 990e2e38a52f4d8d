"""Our declarations of cuDNN and cuBLASLt against NVIDIA's headers. Compiling them needs neither nvcc nor a GPU."""

import os
import re
from pathlib import Path

import pytest

from tests.kernels.test_abi import KERNELS, compiler_errors

OUR_HEADERS = {"cudnn": KERNELS / "vendor/cudnn.cuh", "cublasLt": KERNELS / "vendor/cublas_lt.cuh"}


def named(scope, prefix, suffix="", **names):
    return {f"{scope}{ours}": f"{prefix}{official}{suffix}" for ours, official in names.items()}


def operation(ours, kind, prefix, image, filter, output):
    fields = {"alpha": "ALPHA", "beta": "BETA", "convolution": "CONV_DESC"}
    return {
        f"{ours}.kind": f"CUDNN_BACKEND_OPERATION_CONVOLUTION_{kind}_DESCRIPTOR",
        **named(
            f"{ours}.",
            f"CUDNN_ATTR_OPERATION_CONVOLUTION_{prefix}_",
            **fields,
            image=image,
            filter=filter,
            output=output,
        ),
    }


# fmt: off
CONSTANTS = {
    "cudnn": {
        **named(
            "Kind::", "CUDNN_BACKEND_", "_DESCRIPTOR", kConvolution="CONVOLUTION", kEngine="ENGINE",
            kConfiguration="ENGINECFG", kHeuristics="ENGINEHEUR", kPlan="EXECUTION_PLAN", kGraph="OPERATIONGRAPH",
            kArguments="VARIANT_PACK", kTensor="TENSOR", kForward="OPERATION_CONVOLUTION_FORWARD",
            kBackwardFilter="OPERATION_CONVOLUTION_BACKWARD_FILTER", kBackwardData="OPERATION_CONVOLUTION_BACKWARD_DATA",
        ),
        **named(
            "Type::", "CUDNN_TYPE_", kHandle="HANDLE", kDataType="DATA_TYPE", kInt64="INT64", kFloat="FLOAT",
            kDouble="DOUBLE", kPointer="VOID_PTR", kConvolutionMode="CONVOLUTION_MODE", kHeuristicsMode="HEUR_MODE",
            kNumericalNote="NUMERICAL_NOTE", kDescriptor="BACKEND_DESCRIPTOR", kBehaviourNote="BEHAVIOR_NOTE",
        ),
        **named(
            "", "CUDNN_ATTR_CONVOLUTION_", kComputeType="COMP_TYPE", kConvolutionMode="CONV_MODE", kDilations="DILATIONS",
            kFilterStrides="FILTER_STRIDES", kPadsAfter="POST_PADDINGS", kPadsBefore="PRE_PADDINGS", kSpatialRank="SPATIAL_DIMS",
        ),
        **named(
            "", "CUDNN_ATTR_", kHeuristicsMode="ENGINEHEUR_MODE", kHeuristicsGraph="ENGINEHEUR_OPERATION_GRAPH",
            kHeuristicsResults="ENGINEHEUR_RESULTS", kConfigurationEngine="ENGINECFG_ENGINE",
            kPlanHandle="EXECUTION_PLAN_HANDLE", kPlanConfiguration="EXECUTION_PLAN_ENGINE_CONFIG",
            kPlanWorkspace="EXECUTION_PLAN_WORKSPACE_SIZE", kGraphHandle="OPERATIONGRAPH_HANDLE",
            kGraphOperations="OPERATIONGRAPH_OPS", kArgumentIds="VARIANT_PACK_UNIQUE_IDS",
            kArgumentPointers="VARIANT_PACK_DATA_POINTERS", kArgumentWorkspace="VARIANT_PACK_WORKSPACE",
            kNumericalNotes="ENGINE_NUMERICAL_NOTE", kBehaviourNotes="ENGINE_BEHAVIOR_NOTE",
        ),
        **named(
            "", "CUDNN_ATTR_TENSOR_", kTensorAlignment="BYTE_ALIGNMENT", kTensorType="DATA_TYPE",
            kTensorSizes="DIMENSIONS", kTensorStrides="STRIDES", kTensorId="UNIQUE_ID",
        ),
        **operation("kForward", "FORWARD", "FORWARD", "X", "W", "Y"),
        **operation("kBackwardData", "BACKWARD_DATA", "BWD_DATA", "DX", "W", "DY"),
        **operation("kBackwardFilter", "BACKWARD_FILTER", "BWD_FILTER", "X", "DW", "DY"),
        **named("", "CUDNN_DATA_", kFloat="FLOAT", kDouble="DOUBLE", kHalf="HALF", kBFloat16="BFLOAT16"),
        **named("", "CUDNN_HEUR_MODE_", kThorough="B", kFallback="FALLBACK", kQuick="A"),
        **named(
            "", "CUDNN_NUMERICAL_NOTE_", kTensorCore="TENSOR_CORE", kNarrowsInputs="DOWN_CONVERT_INPUTS",
            kNarrowSums="REDUCED_PRECISION_REDUCTION", kFft="FFT", kNondeterministic="NONDETERMINISTIC", kWinograd="WINOGRAD",
        ),
        **named("", "CUDNN_", kCrossCorrelation="CROSS_CORRELATION", kCompilesAtRunTime="BEHAVIOR_NOTE_RUNTIME_COMPILATION"),
    },
    "cublasLt": {
        **named(
            "", "CUBLAS_", kNotSupported="STATUS_NOT_SUPPORTED", kComputeFloat="COMPUTE_32F",
            kComputeDouble="COMPUTE_64F", kComputeTf32="COMPUTE_32F_FAST_TF32",
        ),
        **named(
            "", "CUBLASLT_", kTransposeA="MATMUL_DESC_TRANSA", kTransposeB="MATMUL_DESC_TRANSB",
            kEpilogue="MATMUL_DESC_EPILOGUE", kBiasPointer="MATMUL_DESC_BIAS_POINTER", kAddBias="EPILOGUE_BIAS",
            kMostWorkspace="MATMUL_PREF_MAX_WORKSPACE_BYTES", kReductions="MATMUL_PREF_REDUCTION_SCHEME_MASK",
            kReduceInComputeType="REDUCTION_SCHEME_COMPUTE_TYPE", kBatchCount="MATRIX_LAYOUT_BATCH_COUNT",
            kBatchStep="MATRIX_LAYOUT_STRIDED_BATCH_OFFSET",
        ),
        **{f"kAlignments[{i}]": f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{matrix}_BYTES" for i, matrix in enumerate("ABCD")},
    },
}
# fmt: on
RESULT = "cublasLtMatmulHeuristicResult_t"
FIELDS = {"algorithm": "algo", "workspace_bytes": "workspaceSize", "status": "state", "waves": "wavesCount"}
# What our calls rely on without a name for it.
ASSUMPTIONS = {
    "cudnn": [
        "CUDNN_STATUS_SUCCESS == 0",
        "CUDNN_NUMERICAL_NOTE_TYPE_COUNT <= 32",
        "CUDNN_BEHAVIOR_NOTE_TYPE_COUNT <= 32",
    ],
    "cublasLt": [
        "CUBLAS_STATUS_SUCCESS == 0 && CUBLAS_OP_N == 0 && CUBLAS_OP_T == 1",
        f"sizeof(Choice) == sizeof({RESULT}) && alignof(Choice) == alignof({RESULT})",
        *(f"offsetof(Choice, {ours}) == offsetof({RESULT}, {official})" for ours, official in FIELDS.items()),
        *(f"sizeof(Choice::{ours}) == sizeof({RESULT}::{official})" for ours, official in FIELDS.items()),
    ],
}

# Ours<T> is an official type as we spell it: int for an enumeration of its size, and void for what is opaque to us.
PRELUDE = """
#include <type_traits>
template <class T, class = void> struct Translate { using type = T; };
template <class T> using Ours = typename Translate<T>::type;
template <class T> struct Translate<T, std::enable_if_t<std::is_enum_v<T>>> {
  using type = std::conditional_t<sizeof(T) == sizeof(int), int, T>;
};
template <class T> struct Translate<T*> { using type = Ours<T>*; };
template <class T> struct Translate<const T*> { using type = const Ours<T>*; };
template <class R, class... A> struct Translate<R(A...)> { using type = Ours<R>(Ours<A>...); };
"""
OPAQUE = ["cublasLtContext", "cublasLtMatmulAlgo_t"]
OPAQUE += [f"cublasLt{name}Opaque_t" for name in ("MatmulDesc", "MatrixLayout", "MatmulPreference")]
TYPES = {"cudnn": {"cudnnContext": "void"}, "cublasLt": {**dict.fromkeys(OPAQUE, "void"), RESULT: "Choice"}}
MAJOR_VERSIONS = {"cudnn": "CUDNN_MAJOR", "cublasLt": "CUBLAS_VER_MAJOR"}


def declared_constants(header):
    """Each constant's name, with its scope if it needs one."""
    header = re.sub(r"//.*|Kind::k\w+", "", header)
    scoped = r"enum class (\w+) {(.*?)}"
    names = {
        f"{scope}::{name}" for scope, body in re.findall(scoped, header, re.S) for name in re.findall(r"\bk\w+", body)
    }
    return names | set(re.findall(r"\bk[A-Z]\w*", re.sub(scoped, "", header, flags=re.S)))


def assertions(library, header):
    yield from (f"int({ours}) == int({official})" for ours, official in CONSTANTS[library].items())
    functions = re.findall(r'(?:\(\*(\w+)\)[^;]*|(\w+)) = library\["(\w+)"\]', header)
    assert len(functions) == header.count("library[")
    for pointer, alias, official in functions:
        yield f"std::is_same_v<decltype(Api::{pointer or alias}), Ours<decltype(&{official})>>"
    yield " || ".join(f"{MAJOR_VERSIONS[library]} == {major}" for major in re.findall(r'\.so\.(\d+)"', header))
    yield from ASSUMPTIONS[library]


@pytest.fixture
def compile_errors():
    """What the compiler says about a version of our header beside the official one."""
    folder = os.environ.get("ORT_OPS_NVIDIA_HEADERS")
    if not folder:
        pytest.skip("set ORT_OPS_NVIDIA_HEADERS to a folder that holds the headers of cuDNN, cuBLAS and CUDA")
    found = {name: next(Path(folder).rglob(name), None) for name in ("cudnn.h", "cublasLt.h", "cuda_runtime.h")}
    assert all(found.values()), f"ORT_OPS_NVIDIA_HEADERS, {folder}, lacks a header: {found}"

    def run(library, header):
        namespace = re.search(r"namespace (\S+) {", header)[1]
        lines = [
            header.replace("#pragma once", ""),
            f"#include <{library}.h>",
            f"using namespace {namespace};",
            PRELUDE,
        ]
        lines += [f"template <> struct Translate<{a}> {{ using type = {b}; }};" for a, b in TYPES[library].items()]
        lines += [f'static_assert({condition}, "{condition}");' for condition in assertions(library, header)]
        return compiler_errors("\n".join(lines), "-fsyntax-only", *(f"-I{path.parent}" for path in found.values()))

    return run


@pytest.mark.parametrize("library", OUR_HEADERS)
def test_every_constant_has_an_official_name(library):
    listed = {re.match(r"[\w:]+", name)[0] for name in CONSTANTS[library]}
    assert declared_constants(OUR_HEADERS[library].read_text()) == listed


@pytest.mark.parametrize("library", OUR_HEADERS)
def test_declarations_match_the_official_header(compile_errors, library):
    assert compile_errors(library, OUR_HEADERS[library].read_text()) == ""


@pytest.mark.parametrize(
    ("library", "right", "wrong", "culprits"),
    [
        ("cudnn", ["704, 703", "int64_t*, void*"], ["703, 704", "int*, void*"], ["FORWARD_X", "BackendGetAttribute"]),
        (
            "cublasLt",
            ["algorithm[8]", "uint64_t rows"],
            ["algorithm[7]", "int rows"],
            ["workspaceSize", "LayoutCreate"],
        ),
    ],
)
def test_wrong_declarations_are_noticed(compile_errors, library, right, wrong, culprits):
    header = OUR_HEADERS[library].read_text()
    for old, new in zip(right, wrong, strict=True):
        header = header.replace(old, new)
    errors = compile_errors(library, header)
    assert all(culprit in errors for culprit in culprits), errors
