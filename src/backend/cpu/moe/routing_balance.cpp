// Load balancing: the auxiliary loss, and the auxiliary-loss-free bias.

#include <algorithm>
#include <numeric>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/cpu/moe/routing.h"
#include "core/error.h"

namespace turnout::cpu {
namespace {

std::vector<double> loads_of(const Tensor& counted, Index choices, Index experts) {
  std::vector<double> loads(experts);
  for (Index token = 0; token < counted.size(0); ++token) {
    const auto* routes = counted.row<Index>(token);
    for (Index choice = 0; choice < choices && routes[0] >= 0; ++choice) ++loads[routes[choice]];
  }
  return loads;
}

// aux_gradient = experts · share of the load / divisor. With no load, the shares are equal.
void set_aux_gradient(const std::vector<double>& loads, Index divisor, float* aux_gradient) {
  const double total = std::accumulate(loads.begin(), loads.end(), 0.0);
  for (std::size_t expert = 0; expert < loads.size(); ++expert) {
    const double relative =
        total > 0 ? loads[expert] * static_cast<double>(loads.size()) / total : 1;
    aux_gradient[expert] =
        static_cast<float>(relative / static_cast<double>(std::max<Index>(divisor, 1)));
  }
}

}  // namespace

Index count_real_tokens(const Tensor& selected) {
  Index real = 0;
  for (Index token = 0; token < selected.size(0); ++token) real += *selected.row<Index>(token) >= 0;
  return real;
}

void fill_aux_gradient(const RoutingOptions& options, const RoutingInputs& inputs,
                       const Tensor& counted, const Tensor& aux_gradient) {
  using enum RoutingOptions::BalanceLoss;
  const Index experts = aux_gradient.size(1);
  if (options.balance_loss == batch) {
    const auto* counts = inputs.previous_counts.data<Index>();
    require(*std::min_element(counts, counts + experts) >= 0,
            "previous_counts has a negative count");
    return set_aux_gradient({counts, counts + experts}, count_real_tokens(counted),
                            aux_gradient.data<float>());
  }
  const Index length = options.balance_loss == sequence ? inputs.sequence_length : counted.size(0);
  const auto part = [&](Index i) {
    return counted.slice(0, i * length, std::min(length, counted.size(0) - i * length));
  };
  Index real_parts = 0;
  for (Index i = 0; i < aux_gradient.size(0); ++i) real_parts += count_real_tokens(part(i)) > 0;
  const Index choices = options.balance_loss == first_choice ? 1 : options.top_k;
  for (Index i = 0; i < aux_gradient.size(0); ++i) {
    set_aux_gradient(loads_of(part(i), choices, experts), count_real_tokens(part(i)) * real_parts,
                     aux_gradient.row<float>(i));
  }
}

void update_router_bias(Context& context, const Tensor& counts, float rate, const Tensor& bias,
                        Index first) {
  const Index experts = counts.size(0);
  if (context.is_dry_run()) return;
  const auto* loads = counts.data<Index>();
  const Index total = std::accumulate(loads, loads + experts, Index{0});
  for (Index expert = 0; expert < bias.size(0); ++expert) {
    const Index excess = loads[first + expert] * experts - total;
    if (excess != 0) bias.data<float>()[expert] += excess > 0 ? -rate : rate;
  }
}

}  // namespace turnout::cpu
