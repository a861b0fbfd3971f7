#include "bindings/kernel_call.h"

#include <bit>

#include "backend/factory.h"
#include "core/error.h"
#include "core/system.h"

namespace turnout::bindings {
namespace {

// Keeping the workspace spares small calls their page faults. A large call barely notices them,
// and its memory is better given back to the rest of the model.
constexpr Index kMostKeptWorkspace = Index{256} << 20;

DType dtype_of(const nb::ndarray<>& array) {
  constexpr nb::dlpack::dtype kBf16{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Bfloat), 16,
                                    1};
  if (array.dtype() == nb::dtype<float>()) return DType::f32;
  if (array.dtype() == kBf16) return DType::bf16;
  require(array.dtype() == nb::dtype<Index>(), "a tensor is not float32, bfloat16 or int64");
  return DType::i64;
}

GpuRequest request_of(nb::handle place) {
  constexpr int kPortable = 80;
  const auto number = [&](const char* name) { return nb::cast<int>(place.attr(name)); };
  return {.kind = number("emulates") > 0 ? GpuKind::emulator : GpuKind::cuda,
          .index = number("index"),
          .reserved_sms = number("reserved_sms"),
          .architecture = nb::cast<bool>(place.attr("portable")) ? kPortable : number("emulates")};
}

void run_on_cpu(int threads, FunctionRef<void(Context&)> work) {
  const nb::gil_scoped_release released;
  thread_local std::optional<Context> context;
  if (!context) context = cpu_context(threads);
  context->set_threads(threads);
  context->workspace().clear();
  work(*context);
  if (context->workspace().peak_bytes() > kMostKeptWorkspace) context.reset();
}

void report_errors(nb::handle place) { report_gpu_errors(request_of(place)); }

}  // namespace

KernelCall::KernelCall(nb::handle place) : place_(place) {
  if (nb::isinstance<nb::int_>(place)) return;
  gpu_ = request_of(place);
  if (gpu_->kind == GpuKind::cuda) cuda_device_ = gpu_->index;
}

Tensor KernelCall::borrow(nb::handle capsule) {
  if (capsule.is_none()) return {};
  const auto& array = arrays_.emplace_back(nb::cast<nb::ndarray<>>(capsule, false));
  const std::size_t rank = array.ndim();
  require(cuda_device_
              ? array.device_type() == nb::device::cuda::value && array.device_id() == *cuda_device_
              : array.device_type() == nb::device::cpu::value,
          "a tensor is not on {}", cuda_device_ ? "this call's GPU" : "the CPU");
  require(rank >= 1 && rank <= Shape::kMaxDims, "a tensor has {} axes", rank);
  return Tensor::strided(array.data(), dtype_of(array), {array.shape_ptr(), rank},
                         {array.stride_ptr(), rank}, is_on_gpu() ? Device::cuda : Device::cpu);
}

Tensor KernelCall::borrow_output(nb::handle capsule) {
  const Tensor tensor = borrow(capsule);
  if (tensor && !is_on_gpu()) prefer_huge_pages(tensor.data(), tensor.bytes());
  return tensor;
}

void KernelCall::run_there(FunctionRef<void(Context&)> work) const {
  if (!gpu_) return run_on_cpu(nb::cast<int>(place_), work);
  run_on_stream(
      *gpu_, std::bit_cast<void*>(nb::cast<std::uintptr_t>(place_.attr("stream"))),
      [&](Index bytes) {
        return std::bit_cast<void*>(nb::cast<std::uintptr_t>(place_.attr("allocate")(bytes)));
      },
      work);
}

void bind_devices(nb::module_& module) { module.def("report_errors", report_errors); }

}  // namespace turnout::bindings
