#include "train/saver.h"

#include <algorithm>

namespace turnout {
namespace {

// Half of what the worst routing leaves free on the host, because the default limit is all of the
// machine. Beside a GPU the plan is of the GPU's memory, so the host's use is measured.
Index room_for_snapshot(const Run& run) {
  const Resources& resources = run.resources;
  const Index spare =
      resources.gpu ? resources.host_limit - peak_resident_bytes()
                    : std::min(resources.memory_limit, resources.host_limit) - run.worst_case_bytes;
  return spare / 2;
}

}  // namespace

Saver::Saver(Run& run, StepTimer& timer)
    : run_(run),
      comm_(run.engine->comm()),
      timer_(timer),
      saved_step_(run.position.step),
      background_(comm_.for_background()) {}

Saver::~Saver() {
  if (!write_) return;
  comm_.abandon();
  discard();
}

void Saver::save(bool is_good) {
  finish();
  if (is_good) run_.position.last_good_step = run_.position.step;
  run_.with_resume_hint([&] {
    run_.write_checkpoint(comm_, run_.checkpoint_contents(),
                          [&] { return run_.position.last_good_step; });
  });
  saved_step_ = run_.position.step;
}

void Saver::begin() {
  finish();
  std::unique_ptr<Write> write;
  run_.with_resume_hint([&] { write.reset(new Write{run_.checkpoint_contents()}); });
  write->snapshot.track(write->contents.weights);
  write->snapshot.track(write->contents.moments);
  if (!room_) {
    const Index bytes = std::min(room_for_snapshot(run_), write->snapshot.most_bytes());
    collectively(comm_, "saving", [&] { room_.emplace("a snapshot", std::max<Index>(bytes, 1)); });
  }
  write->outcome =
      worker_.run([this, &its = *write, verdict = write->last_good_step.get_future().share()] {
        write_in_background(its, verdict);
      });
  write_ = std::move(write);
  saved_step_ = run_.position.step;
  timer_.note_save_begun();
  if (write_->snapshot.has_device_memory()) release_state();
}

void Saver::write_in_background(Write& write, const std::shared_future<Index>& last_good_step) {
  double start = now();
  bool is_discarded = false;
  try {
    run_.write_checkpoint(*background_, write.contents, [&] {
      write.snapshot.close();
      const double asked_at = now();
      is_discarded = true;
      const Index step = last_good_step.get();
      is_discarded = false;
      start += now() - asked_at;
      return step;
    });
  } catch (...) {
    if (!is_discarded && !is_shared_failure(*background_)) comm_.fail(std::current_exception());
    write.snapshot.close();
    throw;
  }
  write.seconds = now() - start;
}

void Saver::judge(bool is_good) {
  if (is_good) run_.position.last_good_step = write_->contents.position.step;
  write_->is_judged = true;
  write_->last_good_step.set_value(run_.position.last_good_step);
}

// The broken promise makes the writer throw.
void Saver::discard() {
  write_->last_good_step = {};
  write_->outcome.wait();
  write_.reset();
}

// A rank may be waiting for another's writer, which stands still while that rank is in a callback.
// A callback may in turn wait for the first rank, so none goes on until all are released.
void Saver::release_state() {
  if (!write_ || std::exchange(write_->is_released, true)) return;
  write_->snapshot.detach(std::span(room_->data(), room_->bytes()));
  any_over_ranks(comm_, false, "releasing a checkpoint's state");
}

bool Saver::has_write_ended() const {
  return write_ && write_->outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

std::unique_ptr<Saver::Write> Saver::await_write() {
  if (awaits_verdict()) judge(seems_good());
  write_->outcome.wait();
  return std::move(write_);
}

void Saver::finish() {
  if (!write_) return;
  const std::unique_ptr<Write> write = await_write();
  run_.with_resume_hint([&] {
    try {
      write->outcome.get();
    } catch (...) {
      comm_.shared_error = background_->shared_error;
      throw;
    }
  });
  timer_.note_save_ended(write->seconds);
}

void Saver::finish_quietly() {
  if (write_) await_write();
}

void Saver::save_unchecked() { has_present_step() ? finish() : save(seems_good()); }

}  // namespace turnout
