#pragma once

#include "backend/cuda/streams.h"
#include "backend/gpus.h"

namespace turnout::cuda {

/// Loads the driver. Throws an InputError if its library is missing or cannot start.
Driver& open_driver(GpuKind kind);

/// The CUDA back end: one GPU, as one rank or one call from PyTorch uses it.
class Gpu final : public Backend {
 public:
  /// Selects the device for this thread. Kernels run on `borrowed`, or else on a new stream.
  Gpu(Driver& driver, const GpuRequest& request, std::optional<StreamHandle> borrowed = {});
  /// Makes a GPU with no driver, which can serve only dry runs.
  Gpu(const DeviceFacts& facts, const GpuRequest& request);
  ~Gpu() override;

  /// The GPU of `context`, which must be on the CUDA back end.
  static Gpu& of(const Context& context) { return static_cast<Gpu&>(context.backend()); }

  Driver& driver() const { return *driver_; }
  int index() const { return request_.index; }
  const DeviceFacts& facts() const { return facts_; }
  /// The architecture whose grouped GEMMs run, which the request may have overridden.
  int architecture() const;
  /// The SMs that GEMMs may use. It is an even number, because clusters are pairs.
  int multiprocessors() const;
  FastKernels& fast() { return request_.fast; }
  ErrorFlag error_flag() const { return error_flag_; }
  StreamHandle stream_handle() const { return stream_->handle(); }
  /// Throws an InputError if a kernel has raised the error flag since the last call. It does not
  /// wait.
  void report_errors() const;

  std::string description(int threads) const override;
  const Kernels& kernels() const override;
  Memory& memory() override { return memory_; }
  Memory& pinned_memory() override { return pinned_; }
  Stream& stream() override { return *stream_; }
  std::unique_ptr<Stream> new_stream() override;
  void synchronize() override;
  void upload(const Tensor& from, const Tensor& to) override;
  void download(const Tensor& from, const Tensor& to) override;
  bool has_peer_groups() const override { return true; }
  PeerGroup::Id new_group_id() override;
  std::unique_ptr<PeerGroup> join_group(const PeerGroup::Id& id, Index rank, Index ranks) override;

 private:
  class GpuMemory final : public Memory {
   public:
    GpuMemory(Gpu& gpu, MemoryKind kind);
    std::shared_ptr<std::byte> allocate(std::string_view purpose, Index bytes) override;
    void poison(std::span<std::byte> bytes) override;

   private:
    Gpu& gpu_;
    MemoryKind kind_;
  };

  StagingRing& ring();

  Driver* driver_ = nullptr;
  GpuRequest request_;
  DeviceFacts facts_;
  ErrorFlag error_flag_;
  GpuMemory memory_{*this, MemoryKind::device}, pinned_{*this, MemoryKind::pinned};
  std::optional<GpuStream> stream_;
  std::optional<StagingRing> ring_;
};

}  // namespace turnout::cuda
