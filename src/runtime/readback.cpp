#include "runtime/readback.h"

namespace turnout {
namespace {

// A step with more results than this, about eight million tokens on a rank, waits more than once.
constexpr Index kReadbackBytes = Index{32} << 20;

}  // namespace

Readback::Readback(Context& context)
    : backend_(context.backend()), pinned_(context.new_pinned_arena()) {
  pinned_.reserve(kReadbackBytes);
}

void Readback::fetch(const Tensor& tensor, Reader read) {
  if (tensor.device() == Device::cpu) return read(tensor);
  if (!pinned_.has_room_for(tensor.bytes())) finish();
  const Tensor copy = pinned_.allocate("results", tensor.dtype(), tensor.shape());
  backend_.stream().copy(tensor, copy);
  waiting_.emplace_back(copy, std::move(read));
}

void Readback::finish() {
  const auto arrived = std::exchange(waiting_, {});
  backend_.synchronize();
  for (const auto& [copy, read] : arrived) read(copy);
  pinned_.clear();
}

}  // namespace turnout
