#pragma once

#include "hf/model_card.h"
#include "hf/source.h"

// Making one model's folder from another's, a matrix at a time.

namespace turnout {

struct Destination {
  Path folder;                       // It must be new or empty.
  std::optional<StoredType> type{};  // By default the source's.

  /// The folder appears whole, or not at all.
  void create(FunctionRef<void(const Path&)> fill) const;
};

/// Writes the model in its source's style, with any adapter added to the weights.
void write_merged(ModelSource source, Provenance provenance, const Destination& destination);
/// Writes the source's adapter alone, in the form that the server loads.
void write_served_adapter(ModelSource source, Server server, const Provenance& provenance,
                          const Destination& destination);

struct Upcycling {
  Index experts = 8, top_k = 2;
  Index every = 1;  // Each layer whose number from 1 this divides becomes sparse.
  Index seed = 0;
};

/// Writes an MoE with the dense model's logits: each expert is a copy of its layer's MLP, and a
/// token's weights sum to 1. Returns a summary of it.
std::string write_upcycled(const ModelSource& dense, const Upcycling& options,
                           const Destination& destination);

/// Writes `model`, whose values `reader_of` gives, and copies the `unused` tensors of `source`.
void write_converted(const ModelSource& model, const Parameters& parameters,
                     const StoredWeights& source, const std::vector<std::string>& unused,
                     const Provenance& provenance, const Destination& destination,
                     const std::function<ValueReader(const Parameter&)>& reader_of);

}  // namespace turnout
