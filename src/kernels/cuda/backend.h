#pragma once

#include <variant>

#include "kernels/cuda/activation_steps.h"
#include "kernels/cuda/instances.h"
#include "kernels/cuda/product_steps.h"
#include "kernels/cuda/route_steps.h"

// All that libturnout_cuda.so does: it starts kernels. Every decision is taken on this side, where
// it can be tested against the emulator.

namespace turnout::cuda {

using Step =
    std::variant<PlanProducts, ClearTail, ClearEmptyGroups, KeyRoutes, PlaceRoutes, GatherRows,
                 CombineRows, Activate, DifferentiateActivation, SumWeightGradients>;

struct DeviceFacts {
  int architecture = 0, multiprocessors = 0;
  FaultFlag fault{};
};

/// Memory for a library's own use, on a boundary of 256 bytes.
struct Scratch {
  void* data = nullptr;
  Index bytes = 0;
};

/// out = alpha · product + beta · out.
struct ProductLaunch {
  int instance, groups;
  int multiprocessors = 0, device = 0;
  GroupProblems problems;
  float alpha, beta;
};

/// Stable, by the lowest `bits` of the keys.
struct SortLaunch {
  const std::uint32_t *keys, *values;
  std::uint32_t *sorted_keys, *sorted_values;
  int count, bits;
};

/// Each function returns null, or what went wrong. None waits for the GPU. Given no `scratch.data`,
/// one only sets the bytes that it needs.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// Makes it this thread's device.
  virtual const char* select(int device, DeviceFacts& facts) = 0;
  virtual const char* run(const Step& step, void* stream) = 0;
  virtual const char* run(const ProductLaunch& product, Scratch& scratch, void* stream) = 0;
  virtual const char* run(const SortLaunch& sort, Scratch& scratch, void* stream) = 0;
};

/// Raise it with any change to these types.
constexpr int kBackendVersion = 1;
/// The library's one symbol, `turnout_open_cuda`.
using OpenBackend = const char*(int version, Backend** backend);

}  // namespace turnout::cuda
