#include "backend/cuda/kernels.h"
#include "backend/factory.h"

// Values that must have the same bits on every back end. The GPU's logarithms and sines round
// differently, so the host computes these, a piece at a time.

namespace turnout::cuda {
namespace {

constexpr Index kHostPieceElements = Index{1} << 22;

}  // namespace

void fill_normal(Context& context, const Tensor& out, const CounterRng& random, float deviation,
                 Index first) {
  if (context.is_dry_run()) return;
  Context host = cpu_context(context.threads());
  const Index size = out.elements();
  std::vector<std::byte> buffer(std::min(size, kHostPieceElements) * size_of(out.dtype()));
  for (Index done = 0; done < size; done += kHostPieceElements) {
    const Tensor piece(buffer.data(), out.dtype(), {std::min(kHostPieceElements, size - done)});
    turnout::fill_normal(host, piece, random, deviation, first + done);
    context.backend().upload(piece, out.flattened().slice(0, done, piece.size(0)));
  }
}

// The operation cannot start at a later position, so the table is one piece. It has 64 MiB for
// 131,072 positions of heads of 128.
void fill_rotary_table(Context& context, std::span<const float> frequencies, float amplitude,
                       const Tensor& table) {
  if (context.is_dry_run()) return;
  Context host = cpu_context(context.threads());
  std::vector<float> buffer(table.elements());
  const Tensor whole(buffer.data(), DType::f32, table.shape());
  turnout::fill_rotary_table(host, frequencies, amplitude, whole);
  context.backend().upload(whole, table);
}

}  // namespace turnout::cuda
