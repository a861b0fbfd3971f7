#include "backend/cuda/moe/permute.h"

#include "backend/cuda/kernels.h"
#include "backend/cuda/moe/gather.h"

namespace turnout::cuda {
namespace {

template <class Unit>
void gather_in_units(const Context& context, const RowSource& source, const Tensor& out) {
  const auto& [matrix, picks, places] = source;
  const Index element = size_of(out.dtype()), units = out.size(1) * element / Index{sizeof(Unit)};
  const RowTraffic traffic{pointer<char>(matrix),
                           pointer<char>(out),
                           matrix.stride(0) * element,
                           out.stride(0) * element,
                           units,
                           RowSpread::over(units),
                           Gpu::of(context).error_flag()};
  if (places) {
    return launch_each(
        context, traffic.spread.count(matrix.size(0)),
        ScatterRows<Unit>{traffic, pointer<Index>(places), places.size(1), out.size(0)});
  }
  launch_each(context, traffic.spread.count(out.size(0)),
              GatherRows<Unit>{traffic, pointer<Index>(picks), matrix.size(0)});
}

}  // namespace

void gather_into(const Context& context, const RowSource& source, const Tensor& out) {
  const Tensor& from = source.matrix;
  const Index bounds = reinterpret_cast<std::intptr_t>(from.data()) |
                       reinterpret_cast<std::intptr_t>(out.data()) |
                       (from.stride(0) | out.stride(0) | out.size(1)) * size_of(out.dtype());
  if (bounds % kPackBytes == 0) return gather_in_units<Words>(context, source, out);
  bounds % 4 == 0 ? gather_in_units<std::uint32_t>(context, source, out)
                  : gather_in_units<std::uint16_t>(context, source, out);
}

Tensor gathered(Context& context, const RowSource& source) {
  if (!source.picks) return source.matrix;
  const Tensor out = context.workspace().allocate("gemm.gathered", source.matrix.dtype(),
                                                  {source.picks.size(0), source.matrix.size(1)});
  gather_into(context, source, out);
  return out;
}

void gather_rows(Context& context, const Tensor& input, const Tensor& picks, const Tensor& out) {
  gather_into(context, {input, picks}, out);
}

void sum_rows(Context& context, const Tensor& rows, const Tensor& picks, const Tensor& out,
              Write write) {
  const auto spread = RowSpread::over_packs(out.size(1));
  const auto sum = [&]<class Source>(const Source& source) {
    launch_each(context, spread.count(out.size(0)),
                SumPickedRows<Source>{source, rows_of(out), pointer<Index>(picks), rows.size(0),
                                      picks.size(1), write == Write::accumulate, spread,
                                      Gpu::of(context).error_flag()});
  };
  const Rows source = rows_of(rows);
  WholePackRows::fits(source) ? sum(WholePackRows(source)) : sum(source);
}

void place_routes(Context& context, const Tensor& chosen, const Tensor& pieces, Index first_token,
                  const Tensor& places) {
  launch_each(context, chosen.elements(),
              PlaceRoutes{pointer<Index>(chosen), pointer<Index>(pieces), chosen.size(1),
                          pieces.size(0), first_token, pointer<Index>(places)});
}

void find_destinations(Context& context, const Tensor& chosen, Index experts_per_rank, bool to_all,
                       const Tensor& destinations, const Tensor& counts) {
  const Index tokens = chosen.size(0), ranks = counts.size(0), most = destinations.size(1);
  expect(experts_per_rank * ranks < Index{1} << 31 && (!to_all || most <= ranks));
  set_bytes(context, counts, 0);
  launch(context, {ceil_div(tokens, FindDestinations::kThreads)},
         FindDestinations{pointer<Index>(chosen), tokens, chosen.size(1), experts_per_rank, ranks,
                          most, to_all, pointer<Index>(destinations), pointer<Index>(counts),
                          Gpu::of(context).error_flag()});
}

void keep_own_routes(Context& context, const Tensor& chosen, Index first, Index count) {
  launch_each(context, chosen.elements(), KeepOwnRoutes{pointer<Index>(chosen), first, count});
}

}  // namespace turnout::cuda
