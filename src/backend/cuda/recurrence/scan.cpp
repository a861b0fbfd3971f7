#include "backend/cuda/recurrence/scan.h"

#include <algorithm>

#include "backend/cuda/gpu.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/launch.h"

namespace turnout::cuda {

void scan_documents(Context& context, const ScanCall& call, const Tensor& offsets) {
  constexpr Index kBlocks = 256;  // About two for each SM, if there are enough documents.
  const Index most_shares = std::clamp<Index>(kBlocks / call.heads, 1, 8);
  const Index documents = offsets.size(0) - 1, floats = ScanScratch(call, nullptr).floats;
  const Arena::Scope scope(context.workspace());
  auto* scratch = take_workspace<float>(context, "scan", most_shares * call.heads * floats);
  auto* states =
      take_workspace<float>(context, "scan.states", call.heads * call.checkpoint_floats());
  const auto start = [&]<bool kIsBackward>() {
    launch(context, {std::min(most_shares, documents), call.heads},
           ScanDocuments<kIsBackward>{call, pointer<Index>(offsets), documents, floats, scratch,
                                      states, Gpu::of(context).error_flag()});
  };
  call.is_backward ? start.operator()<true>() : start.operator()<false>();
}

}  // namespace turnout::cuda
