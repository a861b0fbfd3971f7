#pragma once

#include <memory>

#include "core/tensor.h"

namespace turnout {

/// A message on its way.
class Transfer {
 public:
  virtual ~Transfer() = default;
  /// Tests the transfer, which also makes progress. It must not be called again once it returns
  /// true.
  virtual bool is_done() = 0;
};

/// Carries messages of less than 2 GiB to other ranks, in order for each peer and tag. One thread
/// calls it at a time, and data moves only during calls.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual Index rank() const = 0;
  virtual Index ranks() const = 0;
  virtual bool ranks_are_threads() const { return false; }
  virtual std::unique_ptr<Transfer> send(Index peer, int tag, const Tensor& data) = 0;
  virtual std::unique_ptr<Transfer> receive(Index peer, int tag, const Tensor& data) = 0;
  /// Makes progress on sends that were reported as done but are still queued.
  virtual void progress() = 0;
  /// Is called before this rank frees unfinished messages, so that no peer copies them afterwards.
  virtual void withdraw() {}

  /// Set once a rank has failed alone. Transfers may then point at freed memory, so no more calls
  /// are allowed.
  bool is_abandoned = false;
};

}  // namespace turnout
