#pragma once

#include <optional>
#include <vector>

#include "backend/cuda/driver.h"
#include "ops/backend.h"

namespace turnout::cuda {

/// Throws the driver's failure, if there is one.
void succeed(Failure failure);

enum class Priority : std::uint8_t { normal, high };

class GpuStream final : public Stream {
 public:
  GpuStream(Driver& driver, Priority priority);
  /// Wraps a stream that the caller owns, such as PyTorch's.
  GpuStream(Driver& driver, StreamHandle borrowed) : driver_(driver), handle_(borrowed) {}
  GpuStream(const GpuStream&) = delete;
  GpuStream& operator=(const GpuStream&) = delete;
  ~GpuStream() override;

  StreamHandle handle() const { return handle_; }

  std::shared_ptr<Event> record(Timing timing) override;
  void wait(const Event& event) override;
  void copy(const Tensor& from, const Tensor& to) override;

 private:
  class GpuEvent;
  class Clock;

  Driver& driver_;
  StreamHandle handle_ = nullptr;
  bool is_owned_ = false;
  std::shared_ptr<Clock> clock_;
};

/// A ring of pinned memory that transfers pass through, because a copy from pageable memory would
/// wait for the stream. An upload waits only if the ring wraps onto a copy that has not yet run.
class StagingRing {
 public:
  static constexpr Index kSegments = 8, kSegmentBytes = Index{4} << 20;

  StagingRing(Memory& pinned, GpuStream& stream);

  void upload(const Tensor& from, const Tensor& to);
  void download(const Tensor& from, const Tensor& to);

 private:
  /// Cuts the two tensors into pieces, and calls visit(host piece, device piece, room in the ring).
  template <class Visit>
  void for_each_piece(const Tensor& host, const Tensor& device, const Visit& visit);
  std::byte* take(Index bytes);

  GpuStream& stream_;
  std::shared_ptr<std::byte> data_;
  std::vector<std::shared_ptr<Event>> left_at_;  // For each segment, an event after its last use.
  Index segment_ = 0, used_ = 0;
};

}  // namespace turnout::cuda
