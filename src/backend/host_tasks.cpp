#include "backend/host_tasks.h"

#include <exception>
#include <vector>

#include "backend/cpu/parallel.h"

namespace turnout {

void run_host_tasks(const Context& host, Index tasks, FunctionRef<void(Index)> body) {
  std::vector<std::exception_ptr> errors(tasks);
  cpu::parallel_for(host, tasks, [&](Index task, int /*worker*/) {
    try {
      body(task);
    } catch (...) {
      errors[task] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace turnout
