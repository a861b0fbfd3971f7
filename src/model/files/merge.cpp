#include <algorithm>

#include "backend/factory.h"
#include "model/files/conversions.h"
#include "model/model.h"
#include "ops/elementwise.h"
#include "ops/gemm.h"

namespace turnout {
namespace {

// weight + scale · B · A, in f32, for one expert at a time.
class MergedMatrices {
 public:
  MergedMatrices(Context& context, const ModelSource& source, const Parameter& a,
                 const Parameter& b)
      : context_(&context),
        base_(source.weights->reader(*a.adapts)),
        a_(source.adapter->values(a)),
        b_(source.adapter->values(b)),
        rank_(source.config.tuning.lora_rank),
        rows_(b.shape[b.shape.rank() - 2]),
        columns_(a.shape[a.shape.rank() - 1]) {
    scale_in_place(context, {a_.data(), DType::f32, {std::ssize(a_)}},
                   source.config.tuning.lora_scale());
  }

  void operator()(Index first, std::span<float> values) {
    read_by_blocks(rows_ * columns_, first, values,
                   [&](Index expert, Index at, std::span<float> part) {
                     if (expert != expert_) merge(expert);
                     std::copy_n(merged_.begin() + at, part.size(), part.begin());
                   });
  }

 private:
  void merge(Index expert) {
    expert_ = expert;
    merged_.resize(rows_ * columns_);
    base_(expert * rows_ * columns_, merged_);
    matmul(*context_, {&b_[expert * rows_ * rank_], DType::f32, {rows_, rank_}},
           {&a_[expert * rank_ * columns_], DType::f32, {rank_, columns_}},
           {merged_.data(), DType::f32, {rows_, columns_}}, Write::accumulate);
  }

  Context* context_;
  StoredWeights::Reader base_;
  std::vector<float> a_, b_, merged_;
  Index rank_, rows_, columns_, expert_ = -1;
};

}  // namespace

void write_merged(ModelSource source, const Destination& destination) {
  source.config.mtp_depth = source.stored_mtp_depth();
  Parameters parameters;
  const Model declares(parameters, source.config);
  source.weights->check(parameters, [](const Parameter& each) { return each.adapts == nullptr; });
  if (source.adapter) source.adapter->check(parameters);
  std::map<const Parameter*, std::array<const Parameter*, 2>> factors;
  for (const Parameter& factor : parameters.all()) {
    if (factor.adapts != nullptr) factors[factor.adapts][factor.is_lora_a() ? 0 : 1] = &factor;
  }
  Context context = cpu_context();
  write_converted(source, parameters, *source.weights, destination,
                  [&](const Parameter& parameter) -> StoredWeights::Reader {
                    if (!factors.contains(&parameter)) return source.weights->reader(parameter);
                    const auto [a, b] = factors.at(&parameter);
                    return MergedMatrices(context, source, *a, *b);
                  });
}

}  // namespace turnout
