#include "schedule/transfer_order.h"

#include <algorithm>
#include <map>
#include <optional>

#include "core/error.h"

namespace turnout {
namespace {

using Kind = TransferStep::Kind;

// Only the order matters for correctness, so it is enough to know which actions are heavy.
double rough_cost(const Action& action) {
  return action.belongs_to_pass() && action.node.type->is_compute_bound ? 1 : 0.01;
}

class TransferPairing {
 public:
  TransferPairing(const std::vector<Schedule>& schedules, const Pipeline& pipeline,
                  Index microbatches) {
    for (Index stage = 0; const Schedule& schedule : schedules) {
      stages_.push_back({&schedule, eager_transfers(schedule, pipeline, stage++, microbatches),
                         TransferSteps(schedule.size() + 1)});
    }
  }

  TransferSteps of_stage(Index number) && {
    while (Stage* stage = earliest_that_can_move()) move(*stage);
    expect(std::ranges::all_of(stages_, &Stage::is_finished));
    return std::move(stages_[number].paired);
  }

 private:
  struct Stage {
    const Schedule* schedule;
    TransferSteps eager, paired;
    std::size_t action = 0, step = 0;
    double clock = 0;

    const TransferStep* next_step() const {
      return step < eager[action].size() ? &eager[action][step] : nullptr;
    }
    bool is_finished() const { return action == schedule->size() && next_step() == nullptr; }
  };

  Stage* earliest_that_can_move() {
    Stage* earliest = nullptr;
    for (Stage& stage : stages_) {
      const TransferStep* step = stage.next_step();
      const bool is_blocked =
          step != nullptr && step->kind == Kind::wait && !paired_at_.contains(step->transfer);
      if (stage.is_finished() || is_blocked) continue;
      if (earliest == nullptr || stage.clock < earliest->clock) earliest = &stage;
    }
    return earliest;
  }

  void move(Stage& stage) {
    const TransferStep* step = stage.next_step();
    if (step == nullptr) {
      stage.clock += rough_cost((*stage.schedule)[stage.action++]);
      stage.step = 0;
      return;
    }
    ++stage.step;
    if (step->kind == Kind::wait) {
      stage.clock = std::max(stage.clock, paired_at_.at(step->transfer));
      stage.paired[stage.action].push_back(*step);
      return;
    }
    const auto [first, is_first] = first_ends_.try_emplace(step->transfer, &stage, *step);
    if (is_first) return;
    const auto [other, its_step] = first->second;
    other->paired[other->action].push_back(its_step);
    stage.paired[stage.action].push_back(*step);
    paired_at_[step->transfer] = std::max(stage.clock, other->clock);
  }

  std::vector<Stage> stages_;
  std::map<StageTransfer, std::pair<Stage*, TransferStep>> first_ends_;
  std::map<StageTransfer, double> paired_at_;
};

}  // namespace

TransferSteps eager_transfers(const Schedule& schedule, const Pipeline& pipeline, Index stage,
                              Index microbatches) {
  TransferSteps steps(schedule.size() + 1);
  for (Index chunk = stage == 0 ? 1 : 0; chunk < pipeline.chunks; ++chunk) {
    steps[0].push_back({Kind::receive, {true, pipeline.part_at(stage, chunk) - 1, 0}});
  }
  const std::vector<Ending> endings = endings_of(schedule, pipeline.chunks);
  std::optional<StageTransfer> in_outbox;
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    const Action& action = schedule[i];
    const Index part = pipeline.part_at(stage, action.chunk), microbatch = action.microbatch;
    std::vector<TransferStep>&before = steps[i], &after = steps[i + 1];
    if (action.is(Phase::forward, kPipelineReceive)) {
      before.push_back({Kind::wait, {true, part - 1, microbatch}});
      if (microbatch + 1 < microbatches)
        after.push_back({Kind::receive, {true, part - 1, microbatch + 1}});
    } else if (action.is(Phase::forward, kPipelineSend)) {
      // A pass with no backward actions ends here, and frees what it sends.
      const bool ends = endings[i] == Ending::pass;
      if (!ends) after.push_back({Kind::receive, {false, part, microbatch}});
      after.push_back({Kind::send, {true, part, microbatch}});
      if (ends) after.push_back({Kind::wait, {true, part, microbatch}});
    } else if (action.is(Phase::backward_input, kPipelineSend)) {
      before.push_back({Kind::wait, {true, part, microbatch}});
      before.push_back({Kind::wait, {false, part, microbatch}});
    } else if (action.is(Phase::backward_input, kPipelineReceive)) {
      if (in_outbox) before.push_back({Kind::wait, *in_outbox});
      in_outbox = {false, part - 1, microbatch};
      after.push_back({Kind::send, *in_outbox});
    }
  }
  if (in_outbox) steps.back().push_back({Kind::wait, *in_outbox});
  return steps;
}

TransferSteps paired_transfers(const std::vector<Schedule>& schedules, const Pipeline& pipeline,
                               Index stage, Index microbatches) {
  return TransferPairing(schedules, pipeline, microbatches).of_stage(stage);
}

}  // namespace turnout
