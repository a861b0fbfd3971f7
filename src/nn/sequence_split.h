#pragma once

#include "comm/communicator.h"
#include "nn/pass.h"

// Context parallelism. A group's ranks each take one contiguous slice of a micro-batch's tokens,
// wherever its documents begin and end, and all that works token by token needs no change. The rest
// gives what one rank would:
//   attention     trades the slice of tokens for a slice of heads (mixers/split_attention.h)
//   recurrences   pass their state on (mixers/split_recurrence.h)
//   convolutions  fetch the few rows before the slice
//   routers       route the whole micro-batch from gathered logits, since capacities and auxiliary
//                 losses depend on all of it
//   the LM head   gathers its losses

namespace turnout {

/// Part `index` of `size` things in so many parts. The first parts have one more than the last.
Range even_part(Index size, Index parts, Index index);

/// One micro-batch, as a context-parallel group holds it.
class SequenceSplit {
 public:
  /// Consecutive documents of the slice. `offsets` counts from the first of them.
  struct Stretch {
    Range rows{};
    Tensor offsets{};
  };
  /// The whole micro-batch, padded to at least a token for each rank.
  struct Whole {
    Index real_tokens = 0;
    Tensor positions{};
    Documents documents{};
    std::vector<Tensor> masks{};  // As RoutingInputs::mask, by MTP depth from 0.
  };
  /// Where the slice meets a neighbour's.
  struct Edge {
    bool cuts_document = false;
    Stretch nearest{}, others{};  // The slice's document at this edge, and all its others.
  };

  /// `group` is its ranks, which are consecutive.
  SequenceSplit(Communicator& comm, Range group, Index rank, Whole whole, const Edge& start,
                const Edge& end)
      : comm_(&comm),
        group_(group),
        position_(rank - group.first),
        whole_(std::move(whole)),
        start_(start),
        end_(end) {}

  Index ranks() const { return group_.count; }
  Index position() const { return position_; }
  Index rank_at(Index position) const { return group_.first + position; }

  const Whole& whole() const { return whole_; }
  Index tokens() const { return whole_.positions.size(0); }
  Range slice_at(Index position) const { return even_part(tokens(), ranks(), position); }
  Range own() const { return slice_at(position_); }
  Tensor own_rows(const Tensor& whole) const { return whole.slice(0, own().first, own().count); }
  const Edge& start() const { return start_; }
  const Edge& end() const { return end_; }

  /// Starts the exchange and waits for it. The other ranks are in the same action.
  void run(Context& context, Exchange exchange) const;
  /// Fills `whole` [tokens, ...] with every rank's `own` rows, which must lie elsewhere.
  void all_gather(Context& context, std::string name, const Tensor& own, const Tensor& whole) const;

 private:
  Communicator* comm_;
  Range group_;
  Index position_;
  Whole whole_;
  Edge start_, end_;
};

}  // namespace turnout
