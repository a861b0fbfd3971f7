#include "backend/cuda/gpu.h"

#include "backend/cuda/kernels.h"
#include "core/error.h"

namespace turnout::cuda {
namespace {

constexpr int kOldestArchitecture = 80;

std::string error_message(Index kind, Index value) {
  switch (kind) {
    case ErrorFlag::kExpert:
      return fmt::format(
          "had a route to expert {}, which does not exist, and left it out; -1 means no route",
          value);
    case ErrorFlag::kOffsets:
      return fmt::format(
          "had offsets that fall or pass the rows at group {}, and took all groups as empty; give "
          "running totals, not sizes",
          value);
    case ErrorFlag::kCount:
      return fmt::format("had a negative count, {}, in previous_counts, and took it as 0", value);
    default:
      return fmt::format("was to read row {}, which does not exist, and took zeros", value);
  }
}

class NcclGroup final : public PeerGroup {
 public:
  NcclGroup(Driver& driver, GroupHandle handle) : driver_(driver), handle_(handle) {}
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;
  ~NcclGroup() override { driver_.leave_group(handle_); }

  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                Stream& stream) override {
    std::vector<PeerTransfer> transfers;
    for (const bool is_send : {true, false}) {
      for (const auto& [peer, data] : is_send ? sends : receives) {
        expect(data.is_contiguous() && data.device() == Device::cuda);
        transfers.push_back({is_send, static_cast<int>(peer), data.data(), data.bytes()});
      }
    }
    succeed(driver_.exchange(handle_, transfers.data(), static_cast<int>(transfers.size()),
                             static_cast<GpuStream&>(stream).handle()));
  }

  void check() override { succeed(driver_.check_group(handle_)); }
  void abort() override { driver_.abort_group(handle_); }

 private:
  Driver& driver_;
  GroupHandle handle_;
};

}  // namespace

Gpu::GpuMemory::GpuMemory(Gpu& gpu, MemoryKind kind)
    // cuBLASLt's heuristics assume this alignment.
    : Memory({kind == MemoryKind::device ? Device::cuda : Device::cpu, 256, false}),
      gpu_(gpu),
      kind_(kind) {}

std::shared_ptr<std::byte> Gpu::GpuMemory::allocate(std::string_view purpose, Index bytes) {
  Driver& driver = gpu_.driver();
  void* data = nullptr;
  succeed(driver.allocate(kind_, bytes, data));
  if (data == nullptr) {
    throw std::runtime_error(fmt::format(
        "out of memory: {} has no room for {} bytes of {}{}; end other programs that use it, or "
        "lower memory_limit to see what would fit",
        kind_ == MemoryKind::device ? gpu_.description(0) : "the host", bytes,
        kind_ == MemoryKind::device ? "" : "pinned memory for ", purpose));
  }
  return {static_cast<std::byte*>(data),
          [&driver, kind = kind_](std::byte* block) { driver.release(kind, block); }};
}

void Gpu::GpuMemory::poison(std::span<std::byte> bytes) {
  if (kind_ == MemoryKind::pinned) return host_memory().poison(bytes);
  if (bytes.empty()) return;
  succeed(gpu_.driver().set_bytes(bytes.data(), 0xff, std::ssize(bytes), gpu_.stream_handle()));
}

Gpu::Gpu(Driver& driver, const GpuRequest& request, std::optional<StreamHandle> borrowed)
    : driver_(&driver), request_(request) {
  succeed(driver.describe(request.index, facts_));
  require(architecture() >= kOldestArchitecture,
          "{} has compute capability {}.{}; turnout's kernels need 8.0 or later", description(0),
          architecture() / 10, architecture() % 10);
  require(request.reserved_sms >= 0 && request.reserved_sms <= facts_.multiprocessors - 2,
          "{} SMs cannot be reserved: this GPU has {}, and the kernels need 2",
          request.reserved_sms, facts_.multiprocessors);
  succeed(driver.select(request.index, error_flag_));
  borrowed ? stream_.emplace(driver, *borrowed) : stream_.emplace(driver, Priority::normal);
}

Gpu::Gpu(const DeviceFacts& facts, const GpuRequest& request) : request_(request), facts_(facts) {}

Gpu::~Gpu() = default;

int Gpu::architecture() const {
  return request_.architecture > 0 ? request_.architecture : facts_.architecture;
}

int Gpu::multiprocessors() const {
  return (facts_.multiprocessors - request_.reserved_sms) / 2 * 2;
}

void Gpu::report_errors() const {
  const Index word = *error_flag_.word;
  if (word == 0) return;
  *error_flag_.word = 0;
  const Index kind = word & (ErrorFlag::kKinds - 1);
  refuse("an earlier call on the GPU {}", error_message(kind, (word - kind) / ErrorFlag::kKinds));
}

std::string Gpu::description(int /*threads*/) const {
  return fmt::format("{}:{} ({})", name_of(request_.kind), request_.index, facts_.name.data());
}

const Kernels& Gpu::kernels() const {
  static constexpr Kernels kTable{TURNOUT_FOR_EACH_KERNEL(TURNOUT_LIST_KERNEL)};
  return kTable;
}

std::unique_ptr<Stream> Gpu::new_stream() {
  return std::make_unique<GpuStream>(driver(), Priority::high);
}

void Gpu::synchronize() {
  stream_->record(Timing::off)->wait();
  report_errors();
}

StagingRing& Gpu::ring() { return ring_ ? *ring_ : ring_.emplace(pinned_, *stream_); }

void Gpu::upload(const Tensor& from, const Tensor& to) { ring().upload(from, to); }

void Gpu::download(const Tensor& from, const Tensor& to) { ring().download(from, to); }

PeerGroup::Id Gpu::new_group_id() {
  PeerGroup::Id id{};
  succeed(driver().new_group_id(id));
  return id;
}

std::unique_ptr<PeerGroup> Gpu::join_group(const PeerGroup::Id& id, Index rank, Index ranks) {
  GroupHandle handle = nullptr;
  succeed(driver().join_group(id, static_cast<int>(rank), static_cast<int>(ranks),
                              std::max(request_.reserved_sms, 2), handle));
  return std::make_unique<NcclGroup>(driver(), handle);
}

}  // namespace turnout::cuda
