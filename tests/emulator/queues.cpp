#include "emulator/queues.h"

#include <algorithm>

namespace turnout::emulator {

bool Mark::is_reached() const { return !queue || queue->done >= count; }

std::shared_ptr<Queue> Queues::add(int device) {
  std::erase_if(queues_,
                [](const auto& each) { return each.use_count() == 1 && each->waiting.empty(); });
  return queues_.emplace_back(std::make_shared<Queue>(Queue{device}));
}

Mark Queues::push(const std::shared_ptr<Queue>& queue, Work work) {
  queue->waiting.push_back(std::move(work));
  return {queue, queue->done + std::ssize(queue->waiting)};
}

std::vector<Mark> Queues::ends_on(int device) const {
  std::vector<Mark> ends;
  for (const auto& queue : queues_) {
    if (queue->device == device) ends.push_back({queue, queue->done + std::ssize(queue->waiting)});
  }
  return ends;
}

void Queues::need(const Mark& mark) {
  if (mark.queue) mark.queue->needed = std::max(mark.queue->needed, mark.count);
}

// Returns whether it got any further, which includes finding more that is needed.
bool Queues::step(Queue& queue) {
  if (queue.waiting.empty()) return false;
  const Work& work = queue.waiting.front();
  if (!work.after.is_reached()) {
    if (queue.done >= queue.needed || work.after.queue->needed >= work.after.count) return false;
    need(work.after);
    return true;
  }
  const Progress progress = work.run ? work.run() : Progress::done;
  if (progress == Progress::done) {
    queue.waiting.pop_front();
    ++queue.done;
  }
  return progress != Progress::none;
}

bool Queues::advance() {
  bool has_run = false;
  for (bool goes_on = true; goes_on; has_run |= goes_on) {
    goes_on = false;
    for (const auto& queue : queues_) {
      while (queue->done < queue->needed && step(*queue)) {
        goes_on = true;
        run_some();
      }
    }
  }
  return has_run;
}

void Queues::run_some() {
  constexpr unsigned kOneIn = 16, kLongestBurst = 32;
  if (order_ != Order::shuffled || queues_.empty() || random_() % kOneIn != 0) return;
  Queue& queue = *queues_[random_() % queues_.size()];
  for (auto burst = random_() % kLongestBurst; burst > 0 && step(queue);) --burst;
}

}  // namespace turnout::emulator
