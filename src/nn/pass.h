#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>
#include "comm/exchange.h"
#include "nn/expert_group.h"
#include "nn/kv_cache.h"
#include "nn/parameters.h"
#include "nn/purpose.h"
#include "ops/attention.h"
#include "ops/routing.h"
#include "ops/vocabulary.h"

namespace turnout {

class SequenceSplit;

/// What one depth of multi-token prediction (MTP) reads and predicts. All are i64 [tokens].
struct MtpInputs {
  Tensor tokens;
  Targets targets;
  Tensor mask;  // 0 where the document has ended.
};

/// The tokens whose hidden states the last LM head reads: those that have a target, or when
/// generating, each sequence's last.
struct ReadTokens {
  Tensor indices{};  // i64 [tokens]: a token's own if it is read, or else the number of tokens.
  Index count = 0;
};

/// Tokens from one or more packed documents, end to end. All are i64 [tokens].
struct MicroBatch {
  Tensor tokens;
  Targets targets;
  Tensor positions;  // Counted from the start of each document.
  Documents documents;
  std::vector<MtpInputs> mtp{};  // mtp[0] is for depth 1.
  ReadTokens read{};
  /// Each token's index among the embedding's trained rows, or else the number of those rows.
  /// Absent if there are none.
  Tensor trained_rows{};
  /// Each token's index among all of the step's, which no layout or micro-batch size changes.
  /// Absent unless LoRA has dropout, whose masks are drawn by it.
  Tensor token_indices{};
  /// Under context parallelism, the members above describe only this rank's slice of the tokens.
  const SequenceSplit* split = nullptr;

  Index size() const { return tokens.size(0); }
};

/// The gradient of the step's objective with respect to each kind of loss.
struct LossWeights {
  std::vector<float> token{};  // For one token's cross-entropy, by MTP depth from 0.
  float auxiliary = 0, z = 0;  // For one layer's router losses.
  /// If set, it gives a further weight for each token of a micro-batch, from all their losses.
  std::function<std::vector<float>(Index microbatch, std::span<const float> losses)> weigh_tokens{};
};

/// What all the routers of a pass share.
struct PassRouting {
  RoutingRng rng;
  Index sequence_length;
  Tensor previous_counts;  // i64 [blocks, experts]: the routes of the step before.
};

/// What a pass's modules publish. It is all that the executor's callers see of the pass, and its
/// tensors last until the pass ends. A pipeline stage has only those of its own nodes.
struct PassOutputs {
  struct Head {
    /// [tokens, hidden], after the final norm. At the last depth only ReadTokens' rows are valid.
    Tensor hidden;
    Tensor token_losses;  // f32 [tokens]. In training, the backward action may write them.
  };
  struct Moe {
    Tensor packed_report;  // See `unpack_report`.
    /// Under expert parallelism, the routes that reached this rank's experts.
    std::optional<Index> dispatched_routes;
    /// The most that the backward pass need not recompute, because their pre-activations are kept
    /// or the experts skipped them.
    Index saved_routes;
  };

  Index microbatch = 0;           // Which of the executor's batches it was.
  std::map<Index, Head> heads{};  // By MTP depth, with 0 for the model's own.
  std::map<Index, Moe> moe{};     // By layer.
  Tensor last_logits{};           // f32 [sequences, vocabulary], when generating.
};

/// What routed experts work with on the host, beside a GPU. The arenas are pinned, and serve as a
/// Pass's of the same names.
struct HostSide {
  Context& context;
  Arena& saved;
  Arena& transient;
};

/// What every node works with on one micro-batch.
struct Pass {
  Context& context;
  Parameters& parameters;
  Purpose purpose;
  DType precision;
  const MicroBatch& batch;
  const LossWeights& loss_weights;
  const KvCache* cache;
  std::span<const Tensor> rotary_tables;  // Indexed by what `ModuleScope::declare_rope` returned.
  PassRouting routing;
  Remat remat;
  const ExpertGroup& expert_group;
  Exchange& outgoing;  // Messages for the executor to start when the action ends.
  PassOutputs& outputs;

  Arena& persistent;  // For the residual stream and the outputs.
  Arena& saved;       // For activations, from a node's forward action to its backward ones.
  Arena& transient;   // For temporaries, from one action to the next few.
  Arena& pinned;      // For what the host reads during the pass.
  std::optional<HostSide> host{};
  /// The residual stream, f32 [tokens, hidden]. Each branch adds to it in place. In the backward
  /// pass it holds its own gradient.
  Tensor residual{};

  /// Whether what is put in `saved` outlasts the block.
  bool saves() const { return &saved != &transient; }
  /// The same pass, saving into another arena.
  Pass saving_in(Arena& arena) const {
    return {context,       parameters, purpose, precision,    batch,    loss_weights, cache,
            rotary_tables, routing,    remat,   expert_group, outgoing, outputs,      persistent,
            arena,         transient,  pinned,  host,         residual};
  }
  /// The same pass, computing and allocating on the host.
  Pass on_host() const {
    const HostSide& side = host.value();
    return {side.context,   parameters,    purpose,
            precision,      batch,         loss_weights,
            cache,          rotary_tables, routing,
            remat,          expert_group,  outgoing,
            outputs,        side.saved,    saves() ? side.saved : side.transient,
            side.transient, pinned};
  }
  void clear_transients() const {
    transient.clear();
    if (host) host->transient.clear();
  }
  /// The same pass on another residual stream, saving into the transient arena.
  Pass without_saving(const Tensor& other_residual) const {
    Pass other = saving_in(transient);
    other.residual = other_residual;
    return other;
  }
  /// The same pass, saving for the backward pass even under activation checkpointing.
  Pass always_saving() const {
    return saving_in(purpose == Purpose::train ? persistent : transient);
  }
  /// A new [tokens, columns] in the pass's precision.
  Tensor rows(Arena& arena, std::string_view name, Index columns) const {
    return arena.allocate(name, precision, {batch.size(), columns});
  }
};

}  // namespace turnout
