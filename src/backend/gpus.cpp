#include "backend/gpus.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "backend/cuda/gpu.h"
#include "core/error.h"
#include "core/system.h"

namespace turnout {
namespace {

GpuRequest with_plain_kernels_of_environment(GpuRequest request) {
  const char* listed = std::getenv("TURNOUT_PLAIN_KERNELS");
  for (std::string_view rest = listed != nullptr ? listed : ""; !rest.empty();) {
    const std::string_view name = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(name.size() + 1, rest.size()));
    const auto* found = std::ranges::find(kFastKernelNames, name, &FastKernelName::name);
    require(found != std::end(kFastKernelNames),
            "TURNOUT_PLAIN_KERNELS: no fast kernel is named '{}'; list any of "
            "dense,grouped,attention",
            name);
    request.fast.*found->is_on = false;
  }
  return request;
}

}  // namespace

cuda::Driver& cuda::open_driver(GpuKind kind) {
  const auto open = [kind]() -> Driver& {
    const auto path = find_own_module(fmt::format("libturnout_{}.so", name_of(kind)));
    require(!path.empty(), "{}",
            kind == GpuKind::cuda
                ? "this turnout was built without CUDA; run 'make cuda' in a clone, or pip install "
                  "it with -C cmake.define.TURNOUT_CUDA=ON"
                : "the emulator is only in a development build; run 'make dev' in a clone");
    Driver* driver = nullptr;
    const Failure failure = reinterpret_cast<OpenDriver*>(load_symbol(path, kOpenDriverSymbol))(
        kDriverVersion, &driver);
    if (failure != nullptr) refuse("{}", failure);
    return *driver;
  };
  // The emulator's options are in the environment, so it is asked each time.
  if (kind == GpuKind::emulator) return open();
  static Driver& loaded = open();
  return loaded;
}

std::vector<GpuInfo> list_gpus(GpuKind kind) {
  cuda::Driver& driver = cuda::open_driver(kind);
  int count = 0;
  if (const cuda::Failure failure = driver.count_devices(count)) refuse("{}", failure);
  require(count > 0, "CUDA finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  std::vector<GpuInfo> gpus;
  for (int index = 0; index < count; ++index) {
    cuda::DeviceFacts facts;
    cuda::succeed(driver.describe(index, facts));
    const std::vector<unsigned char> uuid(facts.uuid.begin(), facts.uuid.end());
    gpus.push_back({facts.name.data(), fmt::format("{:02x}", fmt::join(uuid, "")),
                    facts.architecture, facts.total_bytes});
  }
  return gpus;
}

std::string gpu_library_versions(GpuKind kind) { return cuda::open_driver(kind).versions(); }

Context gpu_context(const GpuRequest& request, int threads) {
  std::shared_ptr<cuda::Gpu> gpu;
  try {
    gpu = std::make_shared<cuda::Gpu>(cuda::open_driver(request.kind),
                                      with_plain_kernels_of_environment(request));
  } catch (const InputError&) {
    throw;
  } catch (const std::runtime_error& error) {
    refuse("GPU {} cannot be opened ({}); see in nvidia-smi whether another program holds it",
           request.index, error.what());
  }
  if (const cuda::Failure failure = gpu->driver().load_kernels()) {
    refuse("{}: {}", gpu->description(threads), failure);
  }
  return {std::move(gpu), threads};
}

Index free_gpu_bytes(const Context& context) {
  Index bytes = 0;
  cuda::succeed(cuda::Gpu::of(context).driver().free_bytes(bytes));
  return bytes;
}

Context nominal_gpu_context(const GpuRequest& request) {
  const cuda::DeviceFacts h100{.name = {"an H100"},
                               .architecture = 90,
                               .multiprocessors = 132,
                               .dense_scratch_bytes = Index{32} << 20};
  return {std::make_shared<cuda::Gpu>(h100, with_plain_kernels_of_environment(request)), 1,
          Mode::dry_run};
}

void run_on_stream(const GpuRequest& request, void* stream, FunctionRef<void*(Index)> allocate,
                   FunctionRef<void(Context&)> work) {
  const auto gpu = std::make_shared<cuda::Gpu>(cuda::open_driver(request.kind),
                                               with_plain_kernels_of_environment(request), stream);
  gpu->report_errors();
  Context measuring(gpu, 1, Mode::dry_run), context(gpu, 1);
  work(measuring);
  const Index bytes = measuring.workspace().peak_bytes(), boundary = gpu->memory().traits.alignment;
  auto* data = static_cast<std::byte*>(allocate(bytes + boundary));
  context.workspace().borrow(data + (-reinterpret_cast<std::uintptr_t>(data) % boundary), bytes);
  work(context);
}

void report_gpu_errors(const GpuRequest& request) {
  cuda::Gpu(cuda::open_driver(request.kind), request, nullptr).report_errors();
}

}  // namespace turnout
