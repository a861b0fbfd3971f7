// Loads the libturnout_cuda.so that is named, and prints the libraries that it finds.

#include <dlfcn.h>

#include <cstdio>

#include "backend/cuda/driver.h"

int main(int count, char** words) {
  using namespace turnout::cuda;
  void* library = count == 2 ? dlopen(words[1], RTLD_NOW) : nullptr;
  if (library == nullptr) return 2;
  auto* open = reinterpret_cast<OpenDriver*>(dlsym(library, kOpenDriverSymbol));
  Driver* driver = nullptr;
  const Failure failure = open(kDriverVersion, &driver);
  std::puts(failure != nullptr ? failure : driver->versions());
  return failure != nullptr ? 1 : 0;
}
