#include "nn/moe/host_dispatcher.h"

namespace turnout {
namespace {

Tensor queue_copy(const Pass& pass, const Tensor& from, Arena& arena) {
  const Tensor to = arena.allocate("experts.transferred", from.dtype(), from.shape());
  if (!pass.context.is_dry_run()) pass.context.backend().stream().copy(from, to);
  return to;
}

}  // namespace

DispatchedTokens HostDispatcher::send(const Pass& pass, const DispatchedTokens& tokens) {
  DispatchedTokens arriving = tokens;
  for (Tensor* rows : {&arriving.input, &arriving.routes.chosen, &arriving.routes.weights})
    *rows = queue_copy(pass, *rows, pass.on_host().saved);
  if (tokens.indices) arriving.indices = queue_copy(pass, tokens.indices, pass.on_host().saved);
  mark_sent(pass);
  return arriving;
}

Tensor HostDispatcher::send_gradient(const Pass& pass, const Tensor& d_out) {
  const Tensor arriving = queue_copy(pass, d_out, pass.on_host().transient);
  mark_sent(pass);
  return arriving;
}

void HostDispatcher::mark_sent(const Pass& pass) {
  if (!pass.context.is_dry_run()) arrived_ = pass.context.backend().stream().record(Timing::off);
}

void HostDispatcher::wait() const {
  if (arrived_) arrived_->wait();
}

Tensor HostDispatcher::bring_back(const Pass& pass, const Tensor& rows) {
  return queue_copy(pass, rows, pass.transient);
}

}  // namespace turnout
