#pragma once

#include <cstdint>
#include <functional>
#include <string>

// Reports how far long work has come: downloading, tokenising, loading, scoring, exporting.

namespace turnout {

enum class ProgressUnit : std::uint8_t { items, bytes };

struct ProgressState {
  std::string task;                  // As in "loading".
  std::int64_t done = 0, total = 0;  // The total is 0 if it is not known.
  ProgressUnit unit = ProgressUnit::items;
  bool has_ended = false;
};

/// While this lives, it is shown every ProgressBar of its thread. The innermost scope wins.
class ProgressScope {
 public:
  explicit ProgressScope(std::function<void(const ProgressState&)> show);
  ProgressScope(const ProgressScope&) = delete;
  ProgressScope& operator=(const ProgressScope&) = delete;
  ~ProgressScope();

 private:
  friend class ProgressBar;

  std::function<void(const ProgressState&)> show_;  // It must not throw.
  ProgressScope* outer_;
};

/// One task, which ends with this object. Outside any scope it does nothing.
class ProgressBar {
 public:
  ProgressBar(std::string task, std::int64_t total, ProgressUnit unit = ProgressUnit::items);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void advance(std::int64_t count = 1) { set(state_.done + count, state_.total); }
  void set(std::int64_t done, std::int64_t total);

 private:
  void show() const;

  ProgressState state_;
};

}  // namespace turnout
