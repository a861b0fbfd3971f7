#include <algorithm>
#include <numeric>
#include <vector>

#include "backend/cpu/ids.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"
#include "ops/route_pieces.h"

namespace turnout::cpu {

void place_routes(Context& context, const Tensor& chosen, const Tensor& pieces, Index first_token,
                  const Tensor& places) {
  parallel_rows(context, {chosen.size(0), chosen.size(1)}, [&](Index token, Index, int) {
    for (Index choice = 0; choice < chosen.size(1); ++choice) {
      places.row<Index>(token)[choice] =
          place_of_route(pieces.data<Index>(), pieces.size(0), chosen.row<Index>(token)[choice],
                         first_token + token);
    }
  });
}

void find_destinations(Context& context, const Tensor& chosen, Index experts_per_rank, bool to_all,
                       const Tensor& destinations, const Tensor& counts) {
  const Index most = destinations.size(1);
  check_ids(context, "chosen", chosen, -1, experts_per_rank * counts.size(0));
  if (context.is_dry_run()) return;
  std::fill_n(counts.data<Index>(), counts.elements(), 0);
  std::vector<Index> ranks;
  for (Index token = 0; token < chosen.size(0); ++token) {
    ranks.clear();
    for (const Index expert : std::span(chosen.row<Index>(token), chosen.size(1))) {
      if (expert >= 0) ++counts.row<Index>(ranks.emplace_back(expert / experts_per_rank))[1];
    }
    if (to_all) {
      ranks.resize(most);
      std::iota(ranks.begin(), ranks.end(), 0);
    }
    std::ranges::sort(ranks);
    ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
    expect(std::ssize(ranks) <= most);
    for (const Index rank : ranks) ++counts.row<Index>(rank)[0];
    ranks.resize(most, -1);
    std::ranges::copy(ranks, destinations.row<Index>(token));
  }
}

void keep_own_routes(Context& context, const Tensor& chosen, Index first, Index count) {
  if (context.is_dry_run()) return;
  for (Index& expert : std::span(chosen.data<Index>(), chosen.elements())) {
    expert = expert >= first && expert < first + count ? expert - first : -1;
  }
}

void gather_rows(Context& context, const Tensor& input, const Tensor& picks, const Tensor& out) {
  check_ids(context, "picks", picks, 0, input.size(0));
  parallel_rows(context, {out.size(0), out.size(1)}, [&](Index row, Index, int) {
    std::memcpy(out.row(row), input.row(picks.data<Index>()[row]),
                out.size(1) * size_of(out.dtype()));
  });
}

void sum_rows(Context& context, const Tensor& rows, const Tensor& picks, const Tensor& out,
              Write write) {
  const Index width = rows.size(1);
  RowIds ids("picks", picks, -1, rows.size(0));
  const auto picks_of = [&](Index at) {
    return at < picks.size(0) && ids.is_valid(at)
               ? std::span<const Index>(picks.row<Index>(at), picks.size(1))
               : std::span<const Index>();
  };
  parallel_rows(context, {out.size(0), width}, [&](Index at, Index, int) {
    simd_of(context).sum_lines(operand_of(rows), picks_of(at), picks_of(at + 1), row_of(out, at),
                               width, write == Write::accumulate);
  });
  ids.finish(context);
}

}  // namespace turnout::cpu
