#include "backend/cuda/device/driver_api.h"

#include <cudaTypedefs.h>

#include <utility>

namespace turnout::cuda::device {
namespace {

template <class Function>
struct EntryPoint {
  explicit EntryPoint(const char* name) {
    constexpr unsigned kVersion = 12000;
    cudaGetDriverEntryPointByVersion(name, &address, kVersion, cudaEnableDefault);
    cudaGetLastError();
  }

  template <class... Arguments>
  CUresult operator()(Arguments... arguments) const {
    return address == nullptr ? CUDA_ERROR_NOT_FOUND
                              : reinterpret_cast<Function>(address)(arguments...);
  }

  void* address = nullptr;
};

thread_local CUresult tensor_map_result = CUDA_SUCCESS;

bool push(CUcontext context) {
  static const EntryPoint<PFN_cuCtxPushCurrent_v4000> call("cuCtxPushCurrent");
  return call(context) == CUDA_SUCCESS;
}

}  // namespace

CUcontext current_context() {
  static const EntryPoint<PFN_cuCtxGetCurrent_v4000> call("cuCtxGetCurrent");
  CUcontext context = nullptr;
  call(&context);
  return context;
}

InContext::InContext(CUcontext context)
    : has_pushed_(context != nullptr && context != current_context() && push(context)) {}

InContext::~InContext() {
  if (!has_pushed_) return;
  static const EntryPoint<PFN_cuCtxPopCurrent_v4000> pop("cuCtxPopCurrent");
  CUcontext popped = nullptr;
  pop(&popped);
}

Failure take_tensor_map_failure() {
  const CUresult result = std::exchange(tensor_map_result, CUDA_SUCCESS);
  if (result == CUDA_SUCCESS) return nullptr;
  return fail("a tensor map could not be encoded (CUresult " + std::to_string(result) + ")");
}

}  // namespace turnout::cuda::device

// CUTLASS calls these two directly. They stay inside this library.

CUresult cuDriverGetVersion(int* version) {
  return cudaDriverGetVersion(version) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  using namespace turnout::cuda::device;
  static const EntryPoint<PFN_cuTensorMapEncodeTiled_v12000> encode("cuTensorMapEncodeTiled");
  const CUresult result = encode(map, type, rank, address, sizes, strides, box, steps, interleave,
                                 swizzle, promotion, fill);
  if (result != CUDA_SUCCESS) tensor_map_result = result;
  return result;
}
