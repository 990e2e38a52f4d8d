"""Our declarations of ONNX Runtime's C API against its official header, and what the libraries export."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import ort_ops

KERNELS = Path(__file__).parents[2] / "kernels"
OUR_HEADER = KERNELS / "plugin" / "ort_api.h"
TABLES = {"Allocator": "OrtAllocator", "Api": "OrtApi", "ApiBase": "OrtApiBase", "CustomOp": "OrtCustomOp"}
ENUMS = {
    "AllocatorType": "OrtAllocatorType",
    "LoggingLevel": "OrtLoggingLevel",
    "ErrorCode": "OrtErrorCode",
    "ElementType": "ONNXTensorElementDataType",
    "MemoryType": "OrtMemType",
    "Presence": "OrtCustomOpInputOutputCharacteristic",
}
CONSTANTS = {
    "AllocatorType::kDevice": "OrtDeviceAllocator",
    "LoggingLevel::kWarning": "ORT_LOGGING_LEVEL_WARNING",
    "ErrorCode::kFail": "ORT_FAIL",
    "ErrorCode::kInvalidArgument": "ORT_INVALID_ARGUMENT",
    "ElementType::kAny": "ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED",
    "ElementType::kFloat32": "ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT",
    "ElementType::kUInt8": "ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8",
    "ElementType::kInt8": "ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8",
    "ElementType::kInt32": "ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32",
    "ElementType::kBool": "ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL",
    "ElementType::kInt64": "ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64",
    "ElementType::kFloat16": "ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16",
    "ElementType::kFloat64": "ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE",
    "ElementType::kBFloat16": "ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16",
    "MemoryType::kHostInput": "OrtMemTypeCPUInput",
    "MemoryType::kDefault": "OrtMemTypeDefault",
    "Presence::kRequired": "INPUT_OUTPUT_REQUIRED",
    "Presence::kOptional": "INPUT_OUTPUT_OPTIONAL",
    "Presence::kVariadic": "INPUT_OUTPUT_VARIADIC",
}

# Official<T> is T with our names replaced by the official ones. An official function may also be noexcept.
PRELUDE = """
#include <type_traits>
#include "onnxruntime_c_api.h"
using namespace ort_ops::ort;
template <class T> struct Translate { using type = T; };
template <class T> using Official = typename Translate<T>::type;
template <class T> struct Translate<T*> { using type = Official<T>*; };
template <class T> struct Translate<const T> { using type = const Official<T>; };
template <class R, class... A> struct Translate<R(A...)> { using type = Official<R>(Official<A>...); };
template <class R, class... A> struct Translate<R(A...) noexcept> : Translate<R(A...)> {};
"""


def compiler_errors(source, *options):
    command = [os.environ.get("CXX", "c++"), "-std=c++17", f"-I{KERNELS}", *options, "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def body_of(header, name):
    return re.search(rf"(?:struct|enum class) {name}\b[^;{{]*{{(.*?)}};", header, re.S)[1]


def assertions(header, version):
    """One for every entry and constant in our header that this version of the API has."""
    if version < int(re.search(r"kStreamsVersion = (\d+)", header)[1]):
        header = re.sub(r".*; +// kStreamsVersion", "", header)
    header = re.sub(r"//.*", "", header)
    for ours, official in ENUMS.items():
        yield f"sizeof({ours}) == sizeof({official})"
        for name in re.findall(r"\bk\w+", body_of(header, ours)):
            yield f"int({ours}::{name}) == int({CONSTANTS[f'{ours}::{name}']})"
    for ours, official in TABLES.items():
        for declaration in body_of(header, ours).split(";")[:-1]:
            name = re.search(r"\(\*(\w+)\)|(\w+)(\[\d+\])?$", declaration)
            if not (name := name[1] or name[2]).startswith("skip_"):
                yield f"offsetof({ours}, {name}) == offsetof({official}, {name})"
                yield f"std::is_same_v<Official<decltype({ours}::{name})>, Official<decltype({official}::{name})>>"
    yield "sizeof(CustomOp) == offsetof(OrtCustomOp, ReleaseAliasMap) + sizeof(void*)"
    yield "kApiVersion <= ORT_API_VERSION"


@pytest.fixture
def compile_errors():
    """What the compiler says about a version of our header beside the official one."""
    folder = os.environ.get("ORT_INCLUDE_DIR")
    if not folder:
        pytest.skip("set ORT_INCLUDE_DIR to a folder with ONNX Runtime's headers, such as conda's onnxruntime-cpp")
    official = next(Path(folder).rglob("onnxruntime_c_api.h"), None)
    assert official, f"ORT_INCLUDE_DIR, {folder}, holds no onnxruntime_c_api.h"
    version = int(re.search(r"#define ORT_API_VERSION (\d+)", official.read_text())[1])

    def run(header):
        lines = [header.replace("#pragma once", ""), PRELUDE]
        lines += [f"template <> struct Translate<{a}> {{ using type = {b}; }};" for a, b in (TABLES | ENUMS).items()]
        lines += [f'static_assert({condition}, "{condition}");' for condition in assertions(header, version)]
        return compiler_errors("\n".join(lines), "-fsyntax-only", f"-I{official.parent}")

    return run


def test_declarations_match_the_official_header(compile_errors):
    assert compile_errors(OUR_HEADER.read_text()) == ""


@pytest.mark.parametrize(
    ("right", "wrong", "culprit"),
    [("skip_4[22]", "skip_4[21]", "CreateCustomOpDomain"), ("float*", "double*", "KernelInfoGetAttribute_float")],
)
def test_a_wrong_declaration_is_noticed(compile_errors, right, wrong, culprit):
    assert culprit in compile_errors(OUR_HEADER.read_text().replace(right, wrong))


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_library_stands_alone(backend):
    try:
        path = ort_ops.library_path(backend)
    except ort_ops.Error as error:
        if backend == "cpu":
            raise
        pytest.skip(str(error))
    exported = subprocess.check_output(["nm", "--dynamic", "--defined-only", path], text=True)
    names = [line.split()[-1] for line in exported.splitlines()]
    others = [name for name in names if backend == "cpu" or not name.startswith("OrtOpsPool")]
    assert others == ["OrtOpsDefineRegion", "OrtOpsSetBucketKeeper", "OrtOpsStreamingCopy", "RegisterCustomOps"]
    needed = re.findall(r"NEEDED.*\[(.*)\]", subprocess.check_output(["readelf", "--dynamic", path], text=True))
    assert not [name for name in needed if re.search("python|onnxruntime|cuda", name)]
