// The part of ONNX Runtime's C API that we call. Its tables only ever grow, so an entry's position is fixed.
// tests/kernels/test_abi.py checks every name, position and signature here against the official header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtCustomOpDomain;
struct OrtEnv;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtSyncStream;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace ort_ops::ort {

constexpr uint32_t kApiVersion = 18;
// The entries that name this version exist only from it on.
constexpr uint32_t kStreamsVersion = 28;

enum class ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum class ElementType : int {
  kAny = 0,
  kFloat32 = 1,
  kUInt8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kBFloat16 = 16
};
enum class MemoryType : int { kHostInput = -2, kDefault = 0 };
enum class Presence : int { kRequired = 0, kOptional = 1, kVariadic = 2 };

enum class AllocatorType : int { kDevice = 0 };
enum class LoggingLevel : int { kWarning = 2 };

struct Api;

struct Allocator {
  uint32_t version;
  void* (*Alloc)(Allocator*, size_t);
  void (*Free)(Allocator*, void*);
  const OrtMemoryInfo* (*Info)(const Allocator*);
  void* (*Reserve)(Allocator*, size_t);
  void* skip_5;
  void* (*AllocOnStream)(Allocator*, size_t, OrtSyncStream*);  // kStreamsVersion
};

struct CustomOp {
  uint32_t version;
  void* skip_1;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* skip_8;
  void (*KernelDestroy)(void*);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  OrtStatus* (*CreateKernelV2)(const CustomOp*, const Api*, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  void* skip_19[7];
};

struct Api {
  OrtStatus* (*CreateStatus)(ErrorCode, const char*);
  void* skip_1;
  const char* (*GetErrorMessage)(const OrtStatus*);
  OrtStatus* (*CreateEnv)(LoggingLevel, const char*, OrtEnv**);
  void* skip_4[22];
  OrtStatus* (*CreateCustomOpDomain)(const char*, OrtCustomOpDomain**);
  OrtStatus* (*CustomOpDomain_Add)(OrtCustomOpDomain*, const CustomOp*);
  OrtStatus* (*AddCustomOpDomain)(OrtSessionOptions*, OrtCustomOpDomain*);
  void* skip_29[22];
  OrtStatus* (*GetTensorMutableData)(OrtValue*, void**);
  void* skip_52[8];
  OrtStatus* (*GetTensorElementType)(const OrtTensorTypeAndShapeInfo*, ElementType*);
  OrtStatus* (*GetDimensionsCount)(const OrtTensorTypeAndShapeInfo*, size_t*);
  OrtStatus* (*GetDimensions)(const OrtTensorTypeAndShapeInfo*, int64_t*, size_t);
  void* skip_63[2];
  OrtStatus* (*GetTensorTypeAndShape)(const OrtValue*, OrtTensorTypeAndShapeInfo**);
  void* skip_66[2];
  OrtStatus* (*CreateMemoryInfo)(const char*, AllocatorType, int, MemoryType, OrtMemoryInfo**);
  void* skip_69[5];
  OrtStatus* (*MemoryInfoGetType)(const OrtMemoryInfo*, AllocatorType*);
  OrtStatus* (*AllocatorAlloc)(Allocator*, size_t, void**);
  OrtStatus* (*AllocatorFree)(Allocator*, void*);
  OrtStatus* (*AllocatorGetInfo)(const Allocator*, const OrtMemoryInfo**);
  void* skip_78[7];
  OrtStatus* (*KernelInfoGetAttribute_float)(const OrtKernelInfo*, const char*, float*);
  OrtStatus* (*KernelInfoGetAttribute_int64)(const OrtKernelInfo*, const char*, int64_t*);
  OrtStatus* (*KernelInfoGetAttribute_string)(const OrtKernelInfo*, const char*, char*, size_t*);
  void* skip_88[2];
  OrtStatus* (*KernelContext_GetInput)(const OrtKernelContext*, size_t, const OrtValue**);
  OrtStatus* (*KernelContext_GetOutput)(OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**);
  void (*ReleaseEnv)(OrtEnv*);
  void (*ReleaseStatus)(OrtStatus*);
  void* skip_94[5];
  void (*ReleaseTensorTypeAndShapeInfo)(OrtTensorTypeAndShapeInfo*);
  void* skip_100[32];
  void (*ReleaseAllocator)(Allocator*);
  void* skip_133[30];
  OrtStatus* (*KernelInfoGetAttributeArray_int64)(const OrtKernelInfo*, const char*, int64_t*, size_t*);
  void* skip_164[12];
  OrtStatus* (*RegisterAllocator)(OrtEnv*, Allocator*);
  OrtStatus* (*UnregisterAllocator)(OrtEnv*, const OrtMemoryInfo*);
  void* skip_178[15];
  OrtStatus* (*KernelContext_GetGPUComputeStream)(const OrtKernelContext*, void**);
  void* skip_194[36];
  OrtStatus* (*KernelInfo_GetInputCount)(const OrtKernelInfo*, size_t*);
  OrtStatus* (*KernelInfo_GetOutputCount)(const OrtKernelInfo*, size_t*);
  void* skip_232;
  OrtStatus* (*KernelInfo_GetOutputName)(const OrtKernelInfo*, size_t, char*, size_t*);
  void* skip_234[10];
  OrtStatus* (*KernelInfo_GetNodeName)(const OrtKernelInfo*, char*, size_t*);
  void* skip_245[29];
  OrtStatus* (*KernelContext_ParallelFor)(const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*);
  void* skip_275[2];
  OrtStatus* (*KernelContext_GetScratchBuffer)(const OrtKernelContext*, const OrtMemoryInfo*, size_t, void**);
  OrtStatus* (*KernelInfoGetAllocator)(const OrtKernelInfo*, MemoryType, Allocator**);
  void* skip_279[144];
  OrtStatus* (*KernelContext_GetSyncStream)(const OrtKernelContext*, OrtSyncStream**);  // kStreamsVersion
};

struct ApiBase {
  const Api* (*GetApi)(uint32_t);
};

}  // namespace ort_ops::ort
