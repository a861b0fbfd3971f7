#include "nn/mixers/split_recurrence.h"

#include <algorithm>

#include "ops/elementwise.h"

namespace turnout {
namespace {

using Stretch = SequenceSplit::Stretch;

// A scan's way through the ranks: forward with the tokens, or backward against them.
struct Relay {
  const SequenceSplit::Edge &entry, &exit;
  Index step;  // From a position to the one that it passes to.
};

// Calls scan(stretch, incoming, outgoing) on all of the slice. Either state may be absent. A dry
// run takes the slice whole, which needs the most workspace.
template <class Scan>
void scan_in_relay(Context& context, const SequenceSplit& split, const Relay& relay,
                   const Tensor& offsets, const Tensor& arriving, const Scan& scan) {
  const Arena::Scope scope(context.workspace());
  const Tensor leaving =
      context.workspace().allocate("recurrence.passed", DType::f32, arriving.shape());
  const Tensor incoming = relay.entry.cuts_document ? arriving : Tensor();
  const Tensor outgoing = relay.exit.cuts_document ? leaving : Tensor();
  const auto pass_on = [&](const Tensor& received, const Tensor& sent) {
    Exchange exchange{"passing on a recurrence's state"};
    if (received)
      exchange.receives.push_back({split.rank_at(split.position() - relay.step), received});
    if (sent) exchange.sends.push_back({split.rank_at(split.position() + relay.step), sent});
    split.run(context, std::move(exchange));
  };
  if (incoming && relay.entry.others.rows.count > 0 && !context.is_dry_run()) {
    scan(relay.entry.others, Tensor(), outgoing);
    pass_on(incoming, outgoing);
    scan(relay.entry.nearest, incoming, Tensor());
    return;
  }
  pass_on(incoming, {});
  scan(Stretch{{0, split.own().count}, offsets}, incoming, outgoing);
  pass_on({}, outgoing);
}

Tensor rows_in(const Tensor& tensor, Range rows) {
  return tensor ? tensor.slice(0, rows.first, rows.count) : tensor;
}

Recurrence stretch_of(const Recurrence& recurrence, const Stretch& stretch,
                      const Tensor& first_state) {
  Recurrence part = recurrence;
  part.inputs = recurrence.inputs.rows(stretch.rows.first, stretch.rows.count);
  part.offsets = stretch.offsets;
  part.first_state = first_state;
  return part;
}

// A convolution over the slice and its halo, in the workspace.
class HaloConvolution {
 public:
  HaloConvolution(Context& context, const SequenceSplit& split, const CausalConvolution& own)
      : context_(context), split_(split), widened_(own), reach_(own.weight.size(1) - 1) {
    widened_.input = allocate(own.input.dtype());
    copy_part(context, own.input, slice_in(widened_.input));
    Exchange exchange{"fetching a convolution's halo"};
    for (Index other = 0; other < split.ranks(); ++other) {
      if (const Tensor rows = lent_to(other, widened_.input))
        exchange.sends.push_back({split.rank_at(other), rows});
      if (const Tensor rows = borrowed_from(other, widened_.input))
        exchange.receives.push_back({split.rank_at(other), rows});
    }
    split.run(context, std::move(exchange));
  }

  void forward(const Tensor& out) const { convolve_forward(context_, widened_, out); }

  // The halo's outputs are its owners' to differentiate, so their gradient is 0 here.
  void backward(const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight, Write write) {
    const Tensor d_widened_out = allocate(d_out.dtype()), d_widened = allocate(d_input.dtype());
    fill(context_, d_widened_out, 0);
    copy_part(context_, d_out, slice_in(d_widened_out));
    widened_.positions = rows_in(split_.whole().positions, widened_rows());
    convolve_backward(context_, widened_, d_widened_out, d_widened, d_weight, write);

    const Tensor returned = context_.workspace().allocate(
        "convolution.d_halo", d_input.dtype(), {split_.ranks(), reach_, d_input.size(1)});
    Exchange exchange{"returning the gradient of a convolution's halo"};
    std::vector<std::pair<Tensor, Tensor>> sums;
    for (Index other = 0; other < split_.ranks(); ++other) {
      if (const Tensor rows = borrowed_from(other, d_widened))
        exchange.sends.push_back({split_.rank_at(other), rows});
      if (const Tensor rows = lent_to(other, d_widened)) {
        sums.emplace_back(returned[other].slice(0, 0, rows.size(0)), rows);
        exchange.receives.push_back({split_.rank_at(other), sums.back().first});
      }
    }
    split_.run(context_, std::move(exchange));
    for (const auto& [term, sum] : sums) copy(context_, term, sum, Write::accumulate);
    copy_part(context_, slice_in(d_widened), d_input);
  }

 private:
  Range halo_at(Index position) const {
    const Index end = split_.slice_at(position).first;
    return {std::max<Index>(end - reach_, 0), std::min(end, reach_)};
  }
  Range widened_rows() const {
    const Range halo = halo_at(split_.position());
    return {halo.first, halo.count + split_.own().count};
  }
  // Every rank takes room for a whole halo, so that the first one's plan holds for all.
  Tensor allocate(DType dtype) const {
    return context_.workspace()
        .allocate("convolution.widened", dtype,
                  {reach_ + split_.own().count, widened_.weight.size(0)})
        .slice(0, 0, widened_rows().count);
  }

  // The rows of a widened tensor that are in both ranges of tokens. Absent if there are none.
  Tensor common(const Tensor& widened, Range one, Range other) const {
    const Index first = std::max(one.first, other.first), end = std::min(one.end(), other.end());
    return first < end ? widened.slice(0, first - widened_rows().first, end - first) : Tensor();
  }
  Tensor slice_in(const Tensor& widened) const {
    return common(widened, split_.own(), split_.own());
  }
  // A slice may be shorter than a halo, which then spans several.
  Tensor lent_to(Index other, const Tensor& widened) const {
    return common(widened, split_.own(), halo_at(other));
  }
  Tensor borrowed_from(Index other, const Tensor& widened) const {
    return common(widened, split_.slice_at(other), halo_at(split_.position()));
  }

  Context& context_;
  const SequenceSplit& split_;
  const Arena::Scope scope_{context_.workspace()};
  CausalConvolution widened_;
  const Index reach_;
};

}  // namespace

void recurrence_forward(Context& context, const SequenceSplit& split, const Recurrence& recurrence,
                        const Tensor& out) {
  scan_in_relay(context, split, {split.start(), split.end(), 1}, recurrence.offsets,
                recurrence.first_state,
                [&](const Stretch& stretch, const Tensor& first, const Tensor& last) {
                  recurrence_forward(context, stretch_of(recurrence, stretch, first),
                                     rows_in(out, stretch.rows), last);
                });
}

void recurrence_backward(Context& context, const SequenceSplit& split, const Recurrence& recurrence,
                         const Tensor& d_out, const RecurrenceGradients& gradients) {
  const Arena::Scope scope(context.workspace());
  const Tensor arriving = context.workspace().allocate("recurrence.d_state", DType::f32,
                                                       recurrence.first_state.shape());
  scan_in_relay(
      context, split, {split.end(), split.start(), -1}, recurrence.offsets, arriving,
      [&](const Stretch& stretch, const Tensor& d_last, const Tensor& d_first) {
        const Range rows = stretch.rows;
        recurrence_backward(
            context, stretch_of(recurrence, stretch, d_first ? recurrence.first_state : Tensor()),
            rows_in(d_out, rows),
            {gradients.inputs.rows(rows.first, rows.count), rows_in(gradients.a_log_terms, rows),
             rows_in(gradients.skip_terms, rows), d_first, d_last});
      });
}

void convolve_forward(Context& context, const SequenceSplit& split,
                      const CausalConvolution& convolution, const Tensor& out) {
  HaloConvolution(context, split, convolution).forward(out);
}

void convolve_backward(Context& context, const SequenceSplit& split,
                       const CausalConvolution& convolution, const Tensor& d_out,
                       const Tensor& d_input, const Tensor& d_weight, Write write) {
  HaloConvolution(context, split, convolution).backward(d_out, d_input, d_weight, write);
}

}  // namespace turnout
