#include "run/snapshot.h"

#include <algorithm>
#include <ranges>

namespace turnout {
namespace {

constexpr Index kCopyAlignment = sizeof(float);

void copy_to_host(const Parameter& parameter, const Tensor& from, const Tensor& to) {
  from.device() == Device::cpu ? copy_on_host(from, to) : parameter.backend->download(from, to);
}

}  // namespace

Tensor Snapshot::Part::unread() const {
  const Index first = std::ranges::min(read_up_to);
  return live.slice(0, first, live.elements() - first);
}

void Snapshot::track(std::vector<StoredTensor>& tensors) {
  for (StoredTensor& tensor : tensors) {
    if (!tensor.is_held_by_ranks() || tensor.parameter->owned.count == 0) continue;
    const Tensor& live = tensor.owned;
    if (tensor.parameter->is_frozen && live.device() == Device::cpu) continue;
    const auto [entry, is_new] = by_address_.emplace(live.data(), Part{tensor.parameter, live});
    Part* part = &entry->second;
    if (is_new) {
      parts_.push_back(part);
      unread_bytes_ += live.bytes();
    }
    tensor.read_owned = [this, part, reader = part->read_up_to.size()](
                            Range range, std::vector<std::byte>& room) {
      return read(*part, reader, range, room);
    };
    part->read_up_to.push_back(0);
  }
}

bool Snapshot::has_device_memory() const {
  return std::ranges::any_of(parts_,
                             [](const Part* part) { return part->live.device() != Device::cpu; });
}

// A piece of live memory is copied, because the writer keeps it until it has been sent.
Tensor Snapshot::read(Part& part, std::size_t reader, Range range, std::vector<std::byte>& room) {
  std::unique_lock lock(mutex_);
  Tensor piece;
  if (!part.copy && !is_closed_) {
    const Tensor from = part.live.slice(0, range.first, range.count);
    room.resize(from.bytes());
    piece = {room.data(), from.dtype(), from.shape()};
    if (from.device() == Device::cpu) {
      copy_on_host(from, piece);
    } else {
      wanted_ = {part.parameter, from, piece};
      changed_.notify_all();
      changed_.wait(lock, [&] { return !wanted_ || part.copy || is_closed_; });
      wanted_.reset();
    }
  }
  if (is_closed_) throw std::runtime_error("the checkpoint was given up");
  if (part.copy) {
    const Index skipped = part.live.elements() - part.copy.elements();
    piece = part.copy.slice(0, range.first - skipped, range.count);
  }
  unread_bytes_ -= part.unread().bytes();
  part.read_up_to[reader] = range.end();
  unread_bytes_ += part.unread().bytes();
  changed_.notify_all();
  return piece;
}

Index Snapshot::padding() const { return kCopyAlignment * std::ssize(parts_); }

void Snapshot::detach(std::span<std::byte> room) {
  try {
    wait_until_within(std::max<Index>(std::ssize(room) - padding(), 0));
    copy_unread(room.data());
  } catch (...) {
    close();
    throw;
  }
}

void Snapshot::wait_until_within(Index room) {
  std::unique_lock lock(mutex_);
  while (!is_closed_ && unread_bytes_ > room) {
    if (wanted_) {
      copy_to_host(*wanted_->parameter, wanted_->from, wanted_->to);
      wanted_.reset();
      changed_.notify_all();
    }
    changed_.wait(lock);
  }
}

// It goes from the last part backwards, so that the writer reads in place until the two meet.
void Snapshot::copy_unread(std::byte* room) {
  std::unique_lock lock(mutex_);
  for (Index used = 0; Part* part : std::views::reverse(parts_)) {
    const Tensor unread = part->unread();
    if (is_closed_ || unread.elements() == 0) continue;
    const Tensor copy(room + used, unread.dtype(), unread.shape());
    used += round_up(copy.bytes(), kCopyAlignment);
    lock.unlock();
    copy_to_host(*part->parameter, unread, copy);
    lock.lock();
    part->copy = copy;
    changed_.notify_all();
  }
}

void Snapshot::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
}

}  // namespace turnout
