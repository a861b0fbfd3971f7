// Runs the cases, and decides what a failure means.

#include <algorithm>

#include "backend/check/cases.h"
#include "backend/cuda/gpu.h"
#include "backend/factory.h"
#include "core/error.h"

namespace turnout {
namespace check {
namespace {

Case find_case(const KernelUse& use, std::string_view name) {
  const std::vector<Case> cases = cases_for(use);
  const auto found = std::ranges::find(cases, name, &Case::name);
  require(found != cases.end(), "no kernel case for this model is named '{}'", name);
  return *found;
}

// A case with the CPU's results, which any number of the GPU's runs are compared with.
class Comparison {
 public:
  Comparison(Context& gpu, const KernelUse& use, const Case& its_case)
      : gpu_(gpu),
        case_(its_case),
        sizes_(Sizes::small(use)),
        reference_(cpu_context(gpu.threads()), use.precision, Trial::Aim::compare, *this) {
    reference_.perform(*this);
  }

  void operator()(Trial& trial) const { case_.run(trial, sizes_); }

  // Runs the case with the fast kernels that are on, and returns what went wrong. Lack of memory is
  // not a kernel's bug, so it is thrown.
  std::optional<std::string> failure() const {
    Trial trial(gpu_, sizes_.precision, Trial::Aim::compare, *this);
    try {
      trial.perform(*this);
      return trial.difference_from(reference_);
    } catch (const std::exception& error) {
      // Clear the error flag, or the next run would be blamed for this one's error.
      if (!is_gpu_stopped(gpu_)) *cuda::Gpu::of(gpu_).error_flag().word = 0;
      return error.what();
    }
  }

  // Like `failure`, with only these fast kernels on. It throws if the GPU can run nothing more.
  std::optional<std::string> failure_with(const FastKernels& fast) const {
    cuda::Gpu::of(gpu_).fast() = fast;
    const std::optional<std::string> found = failure();
    if (!found || !is_gpu_stopped(gpu_)) return found;
    refuse(
        "{}: checking {} stopped the GPU ({}); set TURNOUT_PLAIN_KERNELS=dense,grouped,attention, "
        "or any of the three, to leave those fast kernels aside, or use device=cpu",
        gpu_.backend().description(0), case_.name, *found);
  }

 private:
  Context& gpu_;
  const Case& case_;
  Sizes sizes_;
  Trial reference_;
};

// Returns whether the case passes as things are. If not, it switches off what is to blame.
bool passes(Context& gpu, const KernelUse& use, const Case& its_case, const Log& log) {
  const Comparison comparison(gpu, use, its_case);
  const FastKernels before = cuda::Gpu::of(gpu).fast();
  const std::optional<std::string> failure = comparison.failure_with(before);
  if (!failure) return true;

  constexpr FastKernels kPlain{false, false, false};
  const std::string device = gpu.backend().description(0);
  if (const auto plain = before == kPlain ? failure : comparison.failure_with(kPlain)) {
    cuda::Gpu::of(gpu).fast() = before;
    refuse("{} fails the check of {}: {}; use device=cpu, and please report it", device,
           its_case.name, *plain);
  }
  // Each fast kernel is switched back on in turn, and stays on if the case still passes.
  FastKernels after = kPlain;
  for (const auto& [name, is_on, what] : kFastKernelNames) {
    after.*is_on = before.*is_on;
    const auto found = after.*is_on ? comparison.failure_with(after) : std::nullopt;
    if (!found) continue;
    after.*is_on = false;
    log.warning(
        "on {}, the fast {} kernel ({}) fails the check of {}: {}; its slower, "
        "plain one takes its place",
        device, name, what, its_case.name, *found);
  }
  cuda::Gpu::of(gpu).fast() = after;
  require(after != before,
          "{} failed the check of {} and then passed it, so its results do not repeat: {}; try "
          "TURNOUT_PLAIN_KERNELS=dense,grouped,attention or device=cpu, and please report it",
          device, its_case.name, *failure);
  return false;
}

}  // namespace
}  // namespace check

bool is_gpu_stopped(Context& gpu) {
  try {
    gpu.backend().stream().record(Timing::off)->wait();
    return false;
  } catch (const std::runtime_error&) {
    return true;
  }
}

// Once a fast kernel is off, earlier cases reach untested fallback kernels, so all run again.
void check_gpu_kernels(Context& gpu, const KernelUse& use, const Log& log) {
  const std::vector<check::Case> cases = check::cases_for(use);
  for (std::size_t next = 0; next < cases.size();) {
    next = check::passes(gpu, use, cases[next], log) ? next + 1 : 0;
  }
}

std::vector<std::string> list_kernel_cases(const KernelUse& use) {
  std::vector<std::string> names;
  for (const check::Case& each : check::cases_for(use)) names.push_back(each.name);
  return names;
}

std::optional<std::string> check_kernel_case(Context& gpu, const KernelUse& use,
                                             std::string_view name) {
  const check::Case found = check::find_case(use, name);
  return check::Comparison(gpu, use, found).failure();
}

KernelTiming time_kernel_case(Context& gpu, const KernelUse& use, std::string_view name,
                              Index tokens) {
  require(tokens > 0, "a kernel is timed on at least one token, not {}", tokens);
  const check::Case found = check::find_case(use, name);
  const check::Sizes sizes = check::Sizes::real(use, tokens);
  const auto body = [&](check::Trial& trial) { found.run(trial, sizes); };
  check::Trial trial(gpu, use.precision, check::Trial::Aim::time, body);
  trial.perform(body);
  return trial.timing();
}

}  // namespace turnout
