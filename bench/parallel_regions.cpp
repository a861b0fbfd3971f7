// Trains with the given settings, and times every task of every parallel region. The work is cut
// for `threads`, but runs on one, so that count may exceed the machine's. many_cores.py reads the
// result: a line of JSON for each step, which lists [place, serial seconds before, [task seconds]].
//
//   parallel_regions KEY=VALUE...

#include <turnout/turnout.h>

#include <filesystem>
#include <iostream>
#include <nlohmann/json.hpp>

#include "backend/cpu/parallel.h"
#include "core/clock.h"

namespace {

using turnout::Index;
using turnout::now;

struct Region {
  turnout::cpu::Place place;
  double serial_seconds;
  std::vector<double> task_seconds;
};

std::vector<Region> regions;
double serial_since = now();

void time_region(const turnout::cpu::Place& place, Index tasks,
                 turnout::FunctionRef<void(Index)> run) {
  const double serial_seconds = now() - serial_since;
  std::vector<double> seconds(tasks);
  for (Index task = 0; task < tasks; ++task) {
    const double start = now();
    run(task);
    seconds[task] = now() - start;
  }
  regions.push_back({place, serial_seconds, std::move(seconds)});
  serial_since = now();
}

// The serial time that ends a step is listed as a region with no tasks.
void print_step(const turnout::StepReport& /*report*/) {
  regions.push_back({turnout::cpu::Place::current(), now() - serial_since, {}});
  nlohmann::json line;
  for (const auto& [place, serial_seconds, task_seconds] : regions) {
    const std::string file = std::filesystem::path(place.file_name()).filename();
    line.push_back({file + ':' + std::to_string(place.line()), serial_seconds, task_seconds});
  }
  std::cout << line << '\n';
  regions.clear();
  serial_since = now();
}

}  // namespace

int main(int argc, char** argv) try {
  turnout::Settings settings;
  for (const std::string word : std::span(argv + 1, argv + argc)) {
    const std::size_t equals = word.find('=');
    settings.insert({word.substr(0, equals), word.substr(equals + 1)});
  }
  turnout::cpu::set_region_runner(time_region);
  turnout::train(settings, {.on_step = print_step});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
