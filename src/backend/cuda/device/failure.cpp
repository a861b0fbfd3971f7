#include "backend/cuda/device/failure.h"

namespace turnout::cuda::device {
namespace {

Failure unfit_driver() {
  int version = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0) {
    return "no NVIDIA driver is installed, or this container was started without it; check "
           "nvidia-smi";
  }
  return fail("the NVIDIA driver is for CUDA " + cuda_version_text(version) +
              ", and turnout was built with " + cuda_version_text(CUDART_VERSION) +
              "; upgrade the driver, or build with an nvcc that is no newer");
}

}  // namespace

Failure fail(std::string message) {
  thread_local std::string kept;
  kept = std::move(message);
  return kept.c_str();
}

Failure within(std::string_view subject, Failure cause) {
  return cause == nullptr ? nullptr : fail(std::string(subject) + ": " + cause);
}

Failure failure_of(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();
  switch (error) {
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorUnsupportedPtxVersion:
      return unfit_driver();
    case cudaErrorStubLibrary:
      return "no NVIDIA driver is loaded, only the toolkit's stub; take its stubs folder out of "
             "LD_LIBRARY_PATH";
    case cudaErrorNoDevice:
      return "CUDA finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return missing_code();
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorLaunchFailure:
      return fail(std::string(cudaGetErrorString(error)) +
                  ", perhaps in an earlier kernel; with CUDA_LAUNCH_BLOCKING=1 the right one is "
                  "named");
    default:
      return cudaGetErrorString(error);
  }
}

Failure missing_code() {
  return "this turnout has no code for this GPU, only for " TURNOUT_BUILT_FOR
         "; build it on this machine, or with 'make cuda'";
}

Failure check_scratch(Scratch scratch, std::size_t needed_bytes) {
  if (needed_bytes <= static_cast<std::size_t>(scratch.bytes)) return nullptr;
  return fail("it needs " + std::to_string(needed_bytes) + " bytes of scratch, and was given " +
              std::to_string(scratch.bytes));
}

std::string cuda_version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace turnout::cuda::device
