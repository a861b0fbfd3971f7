#pragma once

#include <functional>
#include <vector>

#include "ops/context.h"

namespace turnout {

/// Brings small results to the host while a step goes on, so that it waits only once for them all.
class Readback {
 public:
  using Reader = std::function<void(const Tensor& on_host)>;

  explicit Readback(Context& context);

  /// `read` gets the contiguous tensor's values as they are at this point of the stream. Readers
  /// run in order, at the latest in `finish`.
  void fetch(const Tensor& tensor, Reader read);
  /// Waits for all queued work.
  void finish();

 private:
  Backend& backend_;
  Arena pinned_;
  std::vector<std::pair<Tensor, Reader>> waiting_;
};

}  // namespace turnout
