#include "backend/cpu/backend.h"

#include <fmt/format.h>

#include "backend/cpu/kernels.h"
#include "backend/cpu/simd/simd.h"
#include "core/clock.h"
#include "core/plural.h"

namespace turnout::cpu {
namespace {

class PastEvent final : public Event {
 public:
  bool is_done() override { return true; }
  void wait() override {}
  double seconds() override { return seconds_; }

 private:
  double seconds_ = now();
};

class ImmediateStream final : public Stream {
 public:
  std::shared_ptr<Event> record(Timing /*timing*/) override {
    return std::make_shared<PastEvent>();
  }
  void wait(const Event& /*event*/) override {}
  void copy(const Tensor& from, const Tensor& to) override { copy_on_host(from, to); }
};

}  // namespace

std::string CpuBackend::description(int threads) const {
  return fmt::format("{} with {}", simd.name, plural(threads, "thread"));
}

const Kernels& CpuBackend::kernels() const {
  static constexpr Kernels kTable{TURNOUT_FOR_EACH_KERNEL(TURNOUT_LIST_KERNEL)};
  return kTable;
}

Stream& CpuBackend::stream() {
  static ImmediateStream stream;
  return stream;
}

std::unique_ptr<Stream> CpuBackend::new_stream() { return std::make_unique<ImmediateStream>(); }

}  // namespace turnout::cpu
