#pragma once

#include "nn/moe/dispatch.h"
#include "nn/pass.h"

namespace turnout {

/// Moves one micro-batch's rows between the GPU and a layer's experts on the host. The copies are
/// queued on the compute stream, and the host waits only for its own, not for kernels queued later.
///
/// Pinned memory may be handed out again while a copy from it is still queued. That is safe because
/// the host writes there only after `wait`, and so after every earlier copy.
class HostDispatcher {
 public:
  /// These two return where the rows will be, once `wait` has returned.
  DispatchedTokens send(const Pass& pass, const DispatchedTokens& tokens);
  Tensor send_gradient(const Pass& pass, const Tensor& d_out);
  void wait() const;

  /// Returns a copy in the GPU's transient arena, for the kernels that are queued next.
  static Tensor bring_back(const Pass& pass, const Tensor& rows);

 private:
  void mark_sent(const Pass& pass);

  std::shared_ptr<Event> arrived_;
};

}  // namespace turnout
