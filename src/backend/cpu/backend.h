#pragma once

#include "ops/context.h"

namespace turnout::cpu {

struct Simd;

/// The CPU back end, with one instruction set. Its streams run their work at once.
class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Simd& its_simd) : simd(its_simd) {}

  std::string description(int threads) const override;
  const Kernels& kernels() const override;
  Memory& memory() override { return host_memory(); }
  Memory& pinned_memory() override { return host_memory(); }
  Stream& stream() override;
  std::unique_ptr<Stream> new_stream() override;
  void synchronize() override {}
  void upload(const Tensor& from, const Tensor& to) override { copy_on_host(from, to); }
  void download(const Tensor& from, const Tensor& to) override { copy_on_host(from, to); }

  const Simd& simd;
};

/// The instruction set of `context`, which must be on the CPU back end.
inline const Simd& simd_of(const Context& context) {
  return static_cast<const CpuBackend&>(context.backend()).simd;
}

}  // namespace turnout::cpu
