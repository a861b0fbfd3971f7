// Trains with the given settings, and times every task of every parallel region. The work is cut
// for `threads`, but runs on one, so that count may exceed the machine's. many_cores.py reads the
// result: a line for each region, with its place, the serial seconds before it, and each task's
// seconds. A region with no tasks ends a step.
//
//   parallel_regions KEY=VALUE...

#include <fmt/ranges.h>
#include <turnout/turnout.h>

#include <filesystem>
#include <iostream>
#include <span>

#include "backend/cpu/parallel.h"
#include "core/clock.h"

namespace {

using turnout::Index;
using turnout::now;

struct Region {
  turnout::cpu::Place place;
  double serial_seconds;
  Index tasks;
};

// Recording must leave the heap and the caches as they were, so it prints nothing until the end.
std::vector<Region> regions;
std::vector<float> task_seconds;
double serial_since = 0;

void time_region(const turnout::cpu::Place& place, Index tasks,
                 turnout::FunctionRef<void(Index)> run) {
  const double serial_seconds = now() - serial_since;
  regions.push_back({place, serial_seconds, tasks});
  for (Index task = 0; task < tasks; ++task) {
    const double start = now();
    run(task);
    task_seconds.push_back(static_cast<float>(now() - start));
  }
  serial_since = now();
}

void end_step(const turnout::StepReport& /*report*/) {
  time_region(turnout::cpu::Place::current(), 0, [](Index) {});
}

void print_regions() {
  for (const float* seconds = task_seconds.data(); const Region& region : regions) {
    fmt::println("{}:{} {} {}", std::filesystem::path(region.place.file_name()).filename().string(),
                 region.place.line(), region.serial_seconds,
                 fmt::join(seconds, seconds + region.tasks, " "));
    seconds += region.tasks;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  turnout::Settings settings;
  for (const std::string word : std::span(argv + 1, argv + argc)) {
    const std::size_t equals = word.find('=');
    settings.insert({word.substr(0, equals), word.substr(equals + 1)});
  }
  regions.reserve(1 << 20);
  task_seconds.reserve(1 << 24);
  turnout::cpu::set_region_runner(time_region);
  serial_since = now();
  turnout::train(settings, {.on_step = end_step});
  print_regions();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
