#include "kernels/cuda/gpu.h"

#include "core/error.h"
#include "core/system.h"

namespace turnout::cuda {
namespace {

void succeed(const char* failure) {
  if (failure != nullptr) throw std::runtime_error(fmt::format("CUDA: {}", failure));
}

void report(FaultFlag flag) {
  const Index word = *flag.word;
  if (word == 0) return;
  *flag.word = 0;
  const Index kind = word & (FaultFlag::kKinds - 1), value = (word - kind) / FaultFlag::kKinds;
  refuse("an earlier call on the GPU {}",
         kind == FaultFlag::kExpert ? fmt::format("had a route to expert {}, which does not exist, "
                                                  "and left it out; -1 means no route",
                                                  value)
         : kind == FaultFlag::kOffsets
             ? fmt::format("had offsets that fall or pass the rows at group {}, and took all "
                           "groups as empty; give running totals, not sizes",
                           value)
             : fmt::format("was to read row {}, which does not exist, and took zeros", value));
}

}  // namespace

Backend& library() {
  static Backend& loaded = []() -> Backend& {
    const std::filesystem::path path = own_folder() / "libturnout_cuda.so";
    if (!std::filesystem::exists(path)) {
      throw std::runtime_error(
          "this turnout was built without CUDA; run 'make cuda' in a clone, or pip install it with "
          "-C cmake.define.TURNOUT_CUDA=ON");
    }
    Backend* backend = nullptr;
    succeed(reinterpret_cast<OpenBackend*>(load_symbol(path, "turnout_open_cuda"))(kBackendVersion,
                                                                                   &backend));
    return *backend;
  }();
  return loaded;
}

void report_faults(Backend& backend, int device) {
  DeviceFacts facts;
  succeed(backend.select(device, facts));
  report(facts.fault);
}

Gpu::Gpu(Backend& backend, int device, void* stream, int reserved_sms, bool portable)
    : backend_(backend), device_(device), stream_(stream) {
  succeed(backend.select(device, facts_));
  require(facts_.architecture >= kPortable,
          "this GPU has compute capability {}.{}; turnout's kernels need 8.0 or later",
          facts_.architecture / 10, facts_.architecture % 10);
  require(reserved_sms >= 0 && reserved_sms <= facts_.multiprocessors - 2,
          "{} SMs cannot be reserved: this GPU has {}, and the kernels need 2", reserved_sms,
          facts_.multiprocessors);
  facts_.multiprocessors = (facts_.multiprocessors - reserved_sms) / 2 * 2;  // Clusters are pairs.
  if (portable) facts_.architecture = kPortable;
  report(facts_.fault);
}

void Gpu::run(FunctionRef<void*(Index)> allocate, FunctionRef<void(Context&)> work) const {
  Context measuring(*this, Arena(Device::none));
  work(measuring);
  const Index bytes = measuring.workspace().peak_bytes();
  Context context(*this, Arena(Device::cuda, allocate(bytes), bytes));
  work(context);
}

void Gpu::launch(const Context& context, const Step& step) const {
  if (context.device() == Device::none ||
      std::visit([](const auto& each) { return each.count(); }, step) == 0)
    return;
  succeed(backend_.run(step, stream_));
}

template <class Launch>
void Gpu::launch_with_scratch(Context& context, const Launch& launch) const {
  constexpr Index kBoundary = 256;
  Scratch scratch;
  succeed(backend_.run(launch, scratch, stream_));
  const Arena::Scope scope(context.workspace());
  const Tensor room = context.workspace().allocate("gpu.scratch", DType::i64,
                                                   {ceil_div(scratch.bytes + kBoundary, 8)});
  if (context.device() == Device::none) return;
  scratch.data = room.data() + (-reinterpret_cast<std::uintptr_t>(room.data()) % kBoundary);
  succeed(backend_.run(launch, scratch, stream_));
}

void Gpu::launch(Context& context, ProductLaunch product) const {
  product.multiprocessors = facts_.multiprocessors;
  product.device = device_;
  launch_with_scratch(context, product);
}

void Gpu::launch(Context& context, const SortLaunch& sort) const {
  if (sort.count > 0) launch_with_scratch(context, sort);
}

Index aligned_stride(std::string_view name, const Tensor& matrices) {
  const int last = matrices.rank() - 1;
  const Index width = matrices.size(last);
  require(
      width > 0 && width % kPackElements == 0,
      "{} has a width of {}; on a GPU, every width and LoRA rank must be a positive multiple of {}",
      name, width, kPackElements);
  if (matrices.elements() == 0) return width;
  // An axis of one element may have any stride.
  const Index stride = matrices.size(last - 1) > 1 ? matrices.stride(last - 1) : width;
  const Index group_stride = last == 2 && matrices.size(0) > 1 ? matrices.stride(0) : 0;
  const Index all_bytes = (stride | group_stride) * size_of(matrices.dtype()) |
                          reinterpret_cast<std::intptr_t>(matrices.data());
  require(matrices.stride(last) == 1 && stride >= width && all_bytes % kPackBytes == 0,
          "on a GPU, {} must have contiguous rows that each start on a multiple of {} bytes", name,
          kPackBytes);
  return stride;
}

PackRows pack_rows(std::string_view name, const Tensor& matrix) {
  if (!matrix) return {};
  require(matrix.dtype() == DType::bf16, "{} is {}; on a GPU it must be bf16", name,
          name_of(matrix.dtype()));
  return {matrix.data<Pack>(), aligned_stride(name, matrix) / kPackElements};
}

}  // namespace turnout::cuda
