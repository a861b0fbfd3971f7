#include "train/progress_lines.h"

#include <fmt/format.h>

#include "core/clock.h"
#include "io/text.h"

namespace turnout {

std::optional<ProgressLines::Line> ProgressLines::after(const StepReport& report) {
  loss_sum_ += report.loss;
  seconds_per_token_sum_ += 1 / report.tokens_per_s;
  const auto accuracy = report.metrics.find("reward_accuracy");
  if (accuracy != report.metrics.end()) accuracy_sum_ += accuracy->second;
  ++steps_;
  const bool is_milestone = report.val_loss || report.step == report.steps || shown_at_ == 0;
  if (!is_milestone && now() - shown_at_ < seconds_apart_) return std::nullopt;

  std::string text =
      fmt::format("step {}/{}  loss {:.4f}", report.step, report.steps, loss_sum_ / steps_);
  if (accuracy != report.metrics.end())
    text += fmt::format("  accuracy {:.1f}%", 100 * accuracy_sum_ / steps_);
  text += fmt::format("  {:.0f} tokens/s  {} left", steps_ / seconds_per_token_sum_,
                      format_duration(report.seconds_left));
  if (report.val_loss) text += fmt::format("  val_loss {:.4f}", *report.val_loss);
  if (const auto held_out = report.metrics.find("val_reward_accuracy");
      held_out != report.metrics.end()) {
    text += fmt::format("  val_accuracy {:.1f}%", 100 * held_out->second);
  }
  shown_at_ = now();
  loss_sum_ = accuracy_sum_ = seconds_per_token_sum_ = steps_ = 0;
  return Line{text, is_milestone};
}

}  // namespace turnout
