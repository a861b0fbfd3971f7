#include "comm/device_link.h"

#include <algorithm>

#include "comm/collectives.h"
#include "comm/thread_groups.h"
#include "core/error.h"

namespace turnout {

DeviceLink::DeviceLink(Communicator& comm, Backend& backend, const ChannelPeers& peers,
                       PeerAccess access)
    : comm_(comm), backend_(backend) {
  collectively(comm, "connecting GPUs", [&] {
    greetings_ = backend.memory().allocate("connecting GPUs", 8 * (comm.ranks() + 1));
  });
  const Tensor words(greetings_.get(), DType::i64, {comm.ranks() + 1, 1},
                     backend.memory().traits.device);
  for (const auto& [channel, ranks] : peers) {
    if (!any_over_ranks(comm, !ranks.empty(), "connecting GPUs")) continue;
    connections_[channel] = {backend.new_stream(), join(access)};
  }
  watchdog_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  for (const auto& [channel, connection] : connections_) {
    Exchange greeting{"connecting GPUs", channel};
    for (const Index peer : peers.at(channel)) {
      greeting.sends.push_back({peer, words[comm.ranks()]});
      greeting.receives.push_back({peer, words[peer]});
    }
    start(greeting, {})();
    backend.synchronize();
  }
  comm.check();
  comm.device_link = this;
}

DeviceLink::~DeviceLink() {
  comm_.device_link = nullptr;
  try {
    if (std::uncaught_exceptions() > 0) abort();
    for (const auto& [channel, connection] : connections_)
      connection.stream->record(Timing::off)->wait();
  } catch (const std::exception&) {
    abort();
  }
}

std::unique_ptr<PeerGroup> DeviceLink::join(PeerAccess access) {
  if (access == PeerAccess::one_device) return join_on_one_device(comm_);
  PeerGroup::Id id{};
  on_rank0(comm_, "starting NCCL", [&] { id = backend_.new_group_id(); });
  std::ranges::copy(text_of_rank0(comm_, {id.data(), id.size()}, "starting NCCL"), id.begin());
  auto group = collectively(comm_, "starting NCCL",
                            [&] { return backend_.join_group(id, comm_.rank(), comm_.ranks()); });
  if (comm_.ranks_are_threads()) return launching_together(comm_, std::move(group));
  return group;
}

// NCCL has no strides, so a strided message travels as a contiguous copy.
void DeviceLink::transfer(const Exchange& exchange, Connection& connection) const {
  Stream& stream = *connection.stream;
  Index staged = 0;
  const auto contiguous = [&](const Tensor& data) {
    if (data.is_contiguous()) return data;
    const Index first = std::exchange(staged, staged + staging_bytes(data.bytes()));
    expect(exchange.staging && staged <= exchange.staging.bytes());
    return Tensor(exchange.staging.data() + first, data.dtype(), data.shape(), data.device());
  };
  const auto is_remote = [&](const Message& message) {
    return message.peer != comm_.rank() && message.data.elements() > 0;
  };
  std::vector<Message> sends, receives;
  for (const Message& send : exchange.sends) {
    if (!is_remote(send)) continue;
    stream.copy(send.data, sends.emplace_back(Message{send.peer, contiguous(send.data)}).data);
  }
  for (const Message& receive : exchange.receives) {
    if (is_remote(receive)) receives.push_back({receive.peer, contiguous(receive.data)});
  }
  if (!sends.empty() || !receives.empty()) connection.group->exchange(sends, receives, stream);
  for (auto arrived = receives.begin(); const Message& receive : exchange.receives) {
    if (is_remote(receive)) stream.copy(arrived++->data, receive.data);
  }
  exchange.for_each_to_self(comm_.rank(),
                            [&](const Tensor& from, const Tensor& to) { stream.copy(from, to); });
}

std::function<void()> DeviceLink::start(const Exchange& exchange, std::string_view timeline_track) {
  Connection& connection = connections_.at(exchange.channel);
  Timeline* timeline = timeline_track.empty() ? nullptr : comm_.timeline();
  const Timing timing = timeline != nullptr ? Timing::on : Timing::off;
  connection.stream->wait(*backend_.stream().record(Timing::off));
  const auto began = timeline != nullptr ? connection.stream->record(timing) : nullptr;
  transfer(exchange, connection);
  const auto& [from, to] = exchange.readback;
  if (from) connection.stream->copy(from, to);
  const auto done = connection.stream->record(timing);
  if (timeline != nullptr) timeline->add(timeline_track, exchange.name, began, done);
  {
    const std::scoped_lock lock(mutex_);
    posted_.push_back({exchange.name, now(), done});
  }
  return [&stream = backend_.stream(), done, host_waits = static_cast<bool>(from)] {
    stream.wait(*done);
    if (host_waits) done->wait();
  };
}

void DeviceLink::check() {
  comm_.check();
  for (const auto& [channel, connection] : connections_) connection.group->check();
  const std::scoped_lock lock(mutex_);
  while (!posted_.empty() && posted_.front().done->is_done()) posted_.pop_front();
  if (posted_.empty() || now() - posted_.front().posted_at <= comm_.timeout()) return;
  throw std::runtime_error(
      fmt::format("'{}' timed out on the GPU after {} s; look for a rank that has hung or lost "
                  "its network, or raise comm.timeout",
                  posted_.front().name, comm_.timeout()));
}

// The watchdog thread. The host may be blocked in any call to CUDA, so only another thread can end
// a stall. It records the failure before aborting: what the streams then finish is undefined, and
// the next exchange must throw.
void DeviceLink::watch(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  for (std::condition_variable_any sleep; !stop.stop_requested();) {
    try {
      check();
    } catch (...) {
      comm_.fail(std::current_exception());
      return abort();
    }
    sleep.wait_for(lock, stop, std::chrono::milliseconds(100), [] { return false; });
  }
}

void DeviceLink::abort() {
  for (const auto& [channel, connection] : connections_) connection.group->abort();
}

}  // namespace turnout
