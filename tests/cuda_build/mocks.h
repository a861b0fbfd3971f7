#pragma once

#include <atomic>
#include <string>
#include <type_traits>

#include "backend/cuda/driver.h"

// The linker sends this program's calls to dlsym, and a few to CUDA's runtime, to mocks.cpp.

namespace turnout::testing {

/// dlsym then gives `address` for `name`. Other names are the real library's.
bool replace_symbol(const std::string& name, void* address);

/// A mock must have the type that the library's header declares.
#define TURNOUT_MOCK(name, mock) \
  const bool has_##mock =        \
      replace_symbol(#name, reinterpret_cast<void*>(static_cast<decltype(&name)>(mock)))

/// What cudaEventQuery says of every event.
inline std::atomic<bool> events_are_done = true;

inline std::string text_of(cuda::Failure failure) { return failure != nullptr ? failure : ""; }
inline bool mentions(cuda::Failure failure, const std::string& words) {
  return text_of(failure).find(words) != std::string::npos;
}

/// An aligned address that is never dereferenced.
template <class T = void>
T* address(std::uintptr_t number) {
  return reinterpret_cast<T*>(number << 12);
}

}  // namespace turnout::testing
