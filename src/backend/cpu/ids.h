#pragma once

#include <atomic>
#include <span>

#include "backend/cpu/backend.h"
#include "core/error.h"

namespace turnout::cpu {

/// Checks that every value of the contiguous i64 `ids` is in [lowest, limit).
inline void check_ids(const Context& context, std::string_view name, const Tensor& ids,
                      Index lowest, Index limit) {
  if (context.is_dry_run()) return;
  for (Index i = 0, count = ids.elements(); i < count; ++i) {
    const Index id = ids.data<Index>()[i];
    if (id < lowest || id >= limit) refuse("{}[{}] is {}, outside 0 to {}", name, i, id, limit - 1);
  }
}

/// The same check a row at a time, within a parallel region, so that no thread waits for it.
class RowIds {
 public:
  RowIds(std::string_view name, const Tensor& ids, Index lowest, Index limit)
      : name_(name), ids_(ids), lowest_(lowest), limit_(limit) {}

  /// If it is false, the caller skips the row, and `finish` throws.
  bool is_valid(Index row) {
    const auto is_inside = [&](Index id) { return id >= lowest_ && id < limit_; };
    if (std::ranges::all_of(std::span(ids_.row<Index>(row), ids_.size(1)), is_inside)) return true;
    has_failed_ = true;
    return false;
  }
  void finish(const Context& context) const {
    if (has_failed_) check_ids(context, name_, ids_, lowest_, limit_);
  }

 private:
  std::string_view name_;
  const Tensor& ids_;
  Index lowest_, limit_;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace turnout::cpu
