#include "cuda_build/mocks.h"

#include <cuda_runtime_api.h>

#include <map>

namespace turnout::testing {
namespace {

std::map<std::string, void*>& replaced_symbols() {
  static auto* symbols = new std::map<std::string, void*>;
  return *symbols;
}

thread_local int selected_device = 0;

}  // namespace

bool replace_symbol(const std::string& name, void* address) {
  return replaced_symbols().emplace(name, address).second;
}

extern "C" {

void* __real_dlsym(void* library, const char* name);

void* __wrap_dlsym(void* library, const char* name) {
  void* real = __real_dlsym(library, name);
  const auto found = replaced_symbols().find(name);
  return real != nullptr && found != replaced_symbols().end() ? found->second : real;
}

cudaError_t __wrap_cudaGetDevice(int* device) {
  *device = selected_device;
  return cudaSuccess;
}

cudaError_t __wrap_cudaSetDevice(int device) {
  selected_device = device;
  return cudaSuccess;
}

cudaError_t __wrap_cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = address<CUevent_st>(1);
  return cudaSuccess;
}

cudaError_t __wrap_cudaEventRecord(cudaEvent_t /*event*/, cudaStream_t /*stream*/) {
  return cudaSuccess;
}

cudaError_t __wrap_cudaEventQuery(cudaEvent_t /*event*/) {
  return events_are_done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t __wrap_cudaEventDestroy(cudaEvent_t /*event*/) { return cudaSuccess; }

}  // extern "C"

}  // namespace turnout::testing
