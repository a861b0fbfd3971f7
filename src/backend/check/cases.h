#pragma once

#include <cmath>
#include <functional>

#include "backend/check/trial.h"
#include "ops/weight_view.h"

namespace turnout::check {

/// A model's sizes, either real or cut down. Cutting keeps all that chooses a kernel: the head
/// sizes, the hidden width, the router, the adapters' rank, and every width's remainder by 64.
struct Sizes : KernelUse {
  static Sizes small(const KernelUse& use);
  static Sizes real(const KernelUse& use, Index tokens);

  bool is_real = false;
  Index tokens = 0;
  Index short_hidden = 0;  // A cut-down `hidden`, for GEMMs whose other sizes must be large.
};

/// `run` makes its inputs and outputs in the trial, and runs an operation on them. A name is the
/// operation's, and then its variants, each after a dot.
struct Case {
  std::string name;
  std::function<void(Trial&, const Sizes&)> run;
};

class Cases {
 public:
  /// Adds `function(trial, sizes, arguments...)`.
  template <class Function, class... Arguments>
  void add(std::string name, Function function, Arguments... arguments) {
    all.push_back({std::move(name), [=](Trial& trial, const Sizes& sizes) {
                     function(trial, sizes, arguments...);
                   }});
  }

  /// Adds the case twice, with each Write as the last argument.
  template <class Function, class... Arguments>
  void add_both_writes(const std::string& name, Function function, Arguments... arguments) {
    add(name, function, arguments..., Write::overwrite);
    add(name + ".accumulate", function, arguments..., Write::accumulate);
  }

  std::vector<Case> all;
};

/// A case comes after those of the operations that it builds on, so the first to fail is the cause.
std::vector<Case> cases_for(const KernelUse& use);

void add_rowwise_cases(const KernelUse& use, Cases& cases);
void add_gemm_cases(const KernelUse& use, Cases& cases);
void add_vocabulary_cases(const KernelUse& use, Cases& cases);
void add_attention_cases(const KernelUse& use, Cases& cases);
void add_recurrence_cases(const KernelUse& use, Cases& cases);
void add_routing_cases(const KernelUse& use, Cases& cases);
void add_expert_cases(const KernelUse& use, Cases& cases);
void add_quantized_cases(const KernelUse& use, Cases& cases);
void add_decoding_cases(const KernelUse& use, Cases& cases);

/// Random codes, with scales that make the values near 1 / √columns. The matrices have two parts.
WeightView quantized_weights(Trial& trial, const Sizes& sizes, const QuantFormat& format,
                             const Shape& shape);

/// Seeded numbers from 0 to `limit` - 1.
std::vector<Index> draw_integers(Index count, Index limit);

/// The scale of weights whose dot product with `depth` standard normal values is near 1.
inline Spread spread_for_depth(Index depth) { return {1 / std::sqrt(static_cast<float>(depth))}; }

inline double gemm_flops(Index m, Index n, Index k) {
  return 2 * static_cast<double>(m) * static_cast<double>(n) * static_cast<double>(k);
}

}  // namespace turnout::check
