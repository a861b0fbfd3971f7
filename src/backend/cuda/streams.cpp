#include "backend/cuda/streams.h"

#include "backend/cuda/launch.h"
#include "backend/cuda/strided_copy.h"
#include "core/clock.h"
#include "core/error.h"

namespace turnout::cuda {
namespace {

template <class Unit>
void start_strided_copy(Driver& driver, const Tensor& from, const Tensor& to, StreamHandle stream) {
  const int rows = from.ndim() - 2;
  const Index element = size_of(from.dtype());
  const auto view = [&](const Tensor& tensor) -> typename StridedCopy<Unit>::View {
    return {pointer<char>(tensor), tensor.stride(0) * element, tensor.stride(rows) * element};
  };
  const ForEach<StridedCopy<Unit>> kernel{
      {view(from), view(to), from.size(rows), from.size(rows + 1) * element / Index{sizeof(Unit)}},
      from.bytes() / Index{sizeof(Unit)}};
  succeed(driver.launch(launch_of(kernel, grid_for_each(kernel.count)), stream));
}

}  // namespace

void succeed(Failure failure) {
  if (failure != nullptr) throw std::runtime_error(fmt::format("CUDA: {}", failure));
}

// CUDA events give only the time between two of them. So an anchor event is recorded on an idle
// stream and waited for, which ties the GPU's clock to the host's. Intervals are floats, and lose
// precision as they grow, so the anchor is renewed.
class GpuStream::Clock {
 public:
  explicit Clock(Driver& driver) : driver_(driver) {}
  double seconds_of(EventHandle event);

 private:
  Driver& driver_;
  std::shared_ptr<GpuEvent> anchor_;
  double anchored_at_ = 0;
};

class GpuStream::GpuEvent final : public Event {
 public:
  GpuEvent(Driver& driver, StreamHandle stream, Timing timing, std::shared_ptr<Clock> clock)
      : driver_(driver), clock_(std::move(clock)) {
    succeed(driver.record(stream, timing == Timing::on, handle));
  }
  GpuEvent(const GpuEvent&) = delete;
  GpuEvent& operator=(const GpuEvent&) = delete;
  ~GpuEvent() override { driver_.destroy_event(handle); }

  bool is_done() override {
    bool done = false;
    succeed(driver_.query(handle, done));
    return done;
  }

  void wait() override { succeed(driver_.synchronize(handle)); }

  double seconds() override {
    wait();
    return clock_->seconds_of(handle);
  }

  EventHandle handle = nullptr;

 private:
  Driver& driver_;
  std::shared_ptr<Clock> clock_;
};

double GpuStream::Clock::seconds_of(EventHandle event) {
  constexpr double kSecondsBetweenAnchors = 1;
  if (!anchor_ || now() - anchored_at_ > kSecondsBetweenAnchors) {
    const GpuStream idle(driver_, Priority::high);
    anchor_ = std::make_shared<GpuEvent>(driver_, idle.handle(), Timing::on, nullptr);
    anchor_->wait();
    anchored_at_ = now();
  }
  double before = 0;
  succeed(driver_.elapsed(event, anchor_->handle, before));
  return anchored_at_ - before;
}

GpuStream::GpuStream(Driver& driver, Priority priority) : driver_(driver), is_owned_(true) {
  succeed(driver.create_stream(priority == Priority::high, handle_));
}

GpuStream::~GpuStream() {
  if (is_owned_) driver_.destroy_stream(handle_);
}

std::shared_ptr<Event> GpuStream::record(Timing timing) {
  if (timing == Timing::on && !clock_) clock_ = std::make_shared<Clock>(driver_);
  return std::make_shared<GpuEvent>(driver_, handle_, timing, clock_);
}

void GpuStream::wait(const Event& event) {
  succeed(driver_.wait(handle_, static_cast<const GpuEvent&>(event).handle));
}

void GpuStream::copy(const Tensor& from, const Tensor& to) {
  expect(from.shape() == to.shape() && from.dtype() == to.dtype());
  if (from.elements() == 0 || from.data() == to.data()) return;
  if (from.is_contiguous() && to.is_contiguous()) {
    return succeed(driver_.copy(to.data(), from.data(), from.bytes(), handle_));
  }
  const Index row_bytes = from.size(from.ndim() - 1) * size_of(from.dtype());
  row_bytes % kPackBytes == 0 && has_aligned_rows(from) && has_aligned_rows(to)
      ? start_strided_copy<Words>(driver_, from, to, handle_)
  : from.dtype() == DType::u8 ? start_strided_copy<std::uint8_t>(driver_, from, to, handle_)
                              : start_strided_copy<std::uint16_t>(driver_, from, to, handle_);
}

StagingRing::StagingRing(Memory& pinned, GpuStream& stream)
    : stream_(stream),
      data_(pinned.allocate("transfers", kSegments * kSegmentBytes)),
      left_at_(kSegments) {}

std::byte* StagingRing::take(Index bytes) {
  if (used_ + bytes > kSegmentBytes) {
    left_at_[segment_] = stream_.record(Timing::off);
    segment_ = (segment_ + 1) % kSegments;
    used_ = 0;
    if (const auto& lapped = left_at_[segment_]; lapped && !lapped->is_done()) lapped->wait();
  }
  return data_.get() + segment_ * kSegmentBytes +
         std::exchange(used_, used_ + round_up(bytes, 256));
}

template <class Visit>
void StagingRing::for_each_piece(const Tensor& host, const Tensor& device, const Visit& visit) {
  expect(host.shape() == device.shape() && host.dtype() == device.dtype());
  expect(host.device() == Device::cpu && device.device() == Device::cuda);
  const Index element = size_of(host.dtype()), most = kSegmentBytes / element;
  for (Index first = 0; first < host.elements(); first += most) {
    const Index count = std::min(most, host.elements() - first);
    visit(host.flattened().slice(0, first, count), device.flattened().slice(0, first, count),
          Tensor(take(count * element), host.dtype(), {count}));
  }
}

void StagingRing::upload(const Tensor& from, const Tensor& to) {
  for_each_piece(from, to, [&](const Tensor& host, const Tensor& device, const Tensor& staged) {
    copy_on_host(host, staged);
    stream_.copy(staged, device);
  });
}

void StagingRing::download(const Tensor& from, const Tensor& to) {
  for_each_piece(to, from, [&](const Tensor& host, const Tensor& device, const Tensor& staged) {
    stream_.copy(device, staged);
    stream_.record(Timing::off)->wait();
    copy_on_host(staged, host);
  });
}

}  // namespace turnout::cuda
