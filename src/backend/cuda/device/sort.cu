#include <cub/device/device_radix_sort.cuh>

#include "backend/cuda/device/sort.h"

namespace turnout::cuda::device {
namespace {

template <class Key>
Failure sort_pairs(const RadixSort& sort, Scratch scratch, cudaStream_t stream) {
  std::size_t bytes = 0;
  const auto call = [&](void* storage) {
    return failure_of(cub::DeviceRadixSort::SortPairs(
        storage, bytes, static_cast<const Key*>(sort.keys), static_cast<Key*>(sort.sorted_keys),
        sort.values, sort.sorted_values, sort.count, 0, sort.bits, stream));
  };
  // Without storage, CUB only measures.
  if (const Failure failure = call(nullptr)) return failure;
  if (const Failure failure = check_scratch(scratch, bytes)) return failure;
  return call(scratch.data);
}

// This is more than one tile, which CUB would sort with a separate kernel.
constexpr int kManyPairs = 1 << 15;
constexpr Index kArrayBytes = kManyPairs * sizeof(std::uint64_t);
constexpr Index kTrialScratchBytes =
    scratch_bytes_of(RadixSort{nullptr, nullptr, nullptr, nullptr, kManyPairs, 64, 8});

// `memory` has three arrays and the scratch. The first array is both the keys and the values.
Failure run_trials(char* memory, cudaStream_t stream) {
  Failure failure = failure_of(cudaMemsetAsync(memory, 0, kArrayBytes, stream));
  for (const int key_bytes : {4, 8}) {
    for (const int count : {2, kManyPairs}) {
      if (failure != nullptr) return failure;
      failure = run_sort({memory, reinterpret_cast<std::uint32_t*>(memory), memory + kArrayBytes,
                          reinterpret_cast<std::uint32_t*>(memory + 2 * kArrayBytes), count,
                          8 * key_bytes, key_bytes},
                         {memory + 3 * kArrayBytes, kTrialScratchBytes}, stream);
    }
  }
  return failure != nullptr ? failure : failure_of(cudaStreamSynchronize(stream));
}

}  // namespace

Failure run_sort(const RadixSort& sort, Scratch scratch, cudaStream_t stream) {
  return within("CUB's sort", sort.key_bytes == 8
                                  ? sort_pairs<std::uint64_t>(sort, scratch, stream)
                                  : sort_pairs<std::uint32_t>(sort, scratch, stream));
}

Failure load_sort_kernels(Driver& driver) {
  void* memory = nullptr;
  const Index bytes = 3 * kArrayBytes + kTrialScratchBytes;
  if (const Failure failure = driver.allocate(MemoryKind::device, bytes, memory)) return failure;
  if (memory == nullptr) return "out of memory; end other programs that use this GPU";
  const Failure failure = run_trials(static_cast<char*>(memory), cudaStreamPerThread);
  driver.release(MemoryKind::device, memory);
  return failure;
}

}  // namespace turnout::cuda::device
