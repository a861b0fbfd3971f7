#pragma once

#include <condition_variable>
#include <map>

#include "hf/weights/tensor_files.h"

namespace turnout {

/// Keeps one step's values for a thread that writes them while training goes on. Masters and
/// moments do not change until the next update, so the writer reads them in place, and `detach`
/// copies only what it has not reached by then.
class Snapshot {
 public:
  /// Makes the tensors read through this. Call it before the writer starts.
  void track(std::vector<StoredTensor>& tensors);
  /// Only a back end's own thread may read a GPU's memory, so the writer then waits for `detach`.
  bool has_device_memory() const;

  /// The most room that `detach` can use. Call it before the writer starts.
  Index most_bytes() const { return unread_bytes_ + padding(); }

  /// For the training thread, once. Returns once the tensors may change. It waits until what the
  /// writer has not read fits in `room`, downloading for it meanwhile, and copies that there. If
  /// this throws, so does the writer's next read.
  void detach(std::span<std::byte> room);
  /// For the writer, once it reads no more. It ends any wait in `detach`.
  void close();

 private:
  // What the rank owns of one parameter or moment. Several stored tensors may read it.
  struct Part {
    const Parameter* parameter;
    Tensor live;
    std::vector<Index> read_up_to{};  // For each of those, in elements.
    Tensor copy{};                    // If set, the last elements of `live`.

    Tensor unread() const;
  };

  struct Download {
    const Parameter* parameter;
    Tensor from, to;
  };

  Tensor read(Part& part, std::size_t reader, Range range, std::vector<std::byte>& room);
  void wait_until_within(Index room);
  void copy_unread(std::byte* room);
  Index padding() const;

  std::map<const std::byte*, Part> by_address_;
  std::vector<Part*> parts_;  // In the order in which they are written.

  std::mutex mutex_;  // Guards the parts' progress and copies, and the members below.
  std::condition_variable changed_;
  Index unread_bytes_ = 0;
  std::optional<Download> wanted_;
  bool is_closed_ = false;
};

}  // namespace turnout
