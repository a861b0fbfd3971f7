#include <algorithm>

#include "backend/factory.h"
#include "hf/convert/conversions.h"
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
        rank_(b.size_of(LogicalAxis::lora_rank)),
        rows_(b.size_of(LogicalAxis::output)),
        columns_(a.size_of(LogicalAxis::input)) {
    scale_in_place(context, {a_.data(), DType::f32, {std::ssize(a_)}},
                   source.config.spec.finetune.size_of(*a.adapts).scale());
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
  ValueReader base_;
  std::vector<float> a_, b_, merged_;
  Index rank_, rows_, columns_, expert_ = -1;
};

// The table, with the adapter's rows in place of its own.
ValueReader with_token_rows(const ModelSource& source, const Parameter& rows) {
  const Index width = rows.shape[1];
  std::map<Index, Index> row_of;
  for (Index row = 0;
       const Index id : source.config.spec.finetune.trained_tokens.at(rows.adapts->name))
    row_of[id] = row++;
  return [=, table = source.weights->reader(*rows.adapts), trained = source.adapter->values(rows)](
             Index first, std::span<float> values) {
    table(first, values);
    read_by_blocks(width, first, values, [&](Index id, Index at, std::span<float> part) {
      if (row_of.contains(id))
        std::copy_n(trained.begin() + row_of.at(id) * width + at, part.size(), part.begin());
    });
  };
}

}  // namespace

void write_merged(ModelSource source, Provenance provenance, const Destination& destination) {
  if (source.adapter) provenance.conversion = "A LoRA adapter is merged into its weights.";
  // A checkpoint has its MTP layers as they are in memory, so they too are converted.
  if (std::filesystem::exists(source.weights->folder() / kStyleFile))
    source.config.spec.mtp_depth = source.stored_mtp_depth();
  Parameters parameters;
  const Model declares(parameters, source.config.spec);
  std::map<const Parameter*, std::vector<const Parameter*>> adapters;  // A and B, or token rows.
  for (const Parameter& each : parameters.all()) {
    if (each.adapts != nullptr) adapters[each.adapts].push_back(&each);
  }
  Context context = cpu_context();
  write_converted(source, parameters, *source.weights, source.check(parameters), provenance,
                  destination, [&](const Parameter& parameter) -> ValueReader {
                    if (!adapters.contains(&parameter)) return source.weights->reader(parameter);
                    const std::vector<const Parameter*>& own = adapters.at(&parameter);
                    if (own.size() == 1) return with_token_rows(source, *own[0]);
                    return MergedMatrices(context, source, *own[0], *own[1]);
                  });
}

}  // namespace turnout
