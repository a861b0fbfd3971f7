#include "io/python_helper.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <memory>
#include <mutex>
#include <thread>

#include "core/clock.h"
#include "core/error.h"
#include "core/interruption.h"
#include "core/numa.h"
#include "core/system.h"

namespace turnout {
namespace {

constexpr int kProtocol = 4;

// The current folder is taken off the path, so that no file of the user's is run as a module. If
// this process is killed, the socket closes, and then the child ends whatever it is doing.
constexpr const char* kStartScript = R"(
import sys
sys.path = [folder for folder in sys.path + sys.argv[1:] if folder]
import importlib.util, os, select, threading
def end_with_engine():
    closed = select.poll()
    closed.register(os.dup(0), select.POLLRDHUP)
    closed.poll()
    threading.Event().wait(1)
    os._exit(1)
threading.Thread(target=end_with_engine, daemon=True).start()
if importlib.util.find_spec("turnout"):
    from turnout._helper import serve
    serve()
)";

std::mutex preference_mutex;
std::string preferred_python, preferred_folder;

// Interpreters, each with a folder to add to its path.
std::vector<std::pair<std::string, std::string>> interpreters() {
  if (const char* named = std::getenv("TURNOUT_PYTHON"); named != nullptr && *named != 0)
    return {{named, ""}};
  const std::scoped_lock lock(preference_mutex);
  if (!preferred_python.empty()) return {{preferred_python, preferred_folder}};
  return {{own_folder() / "python3", ""}, {"python3", ""}, {"python", ""}};
}

}  // namespace

void PythonHelper::prefer(std::string python, std::string folder) {
  const std::scoped_lock lock(preference_mutex);
  preferred_python = std::move(python);
  preferred_folder = std::move(folder);
}

Json PythonHelper::json_from(const Path& path) {
  return std::vector<unsigned char>(path.native().begin(), path.native().end());
}

Path PythonHelper::path_from(const Json& bytes) {
  const std::vector<unsigned char> letters = bytes;
  return std::string(letters.begin(), letters.end());
}

PythonHelper::PythonHelper(const std::string& purpose) {
  for (const auto& [python, folder] : interpreters()) {
    try {
      if (start(python, folder) && receive() == Json{{"protocol", kProtocol}}) return;
    } catch (const Interrupted&) {
      stop();
      throw;
    }
    stop();
  }
  throw NoPython(fmt::format(
      "{} needs this version of turnout's Python package; in a clone, run it with scripts/env, or "
      "run \"pip install '.[data]'\". If it is installed, set TURNOUT_PYTHON to that python",
      purpose));
}

// Both directions use the child's standard input. Whatever it prints goes to standard error.
bool PythonHelper::start(const std::string& python, const std::string& folder) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot start Python");
  }
  socket_ = Descriptor(ends[0]);
  const Descriptor childs(ends[1]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, childs.number(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  const std::array<const char*, 5> words{python.c_str(), "-c", kStartScript, folder.c_str(),
                                         nullptr};
  const CpuBinding every_core = CpuBinding::lifted();  // The other ranks wait while it tokenises.
  const int failure = posix_spawnp(&process_, python.c_str(), &actions, nullptr,
                                   const_cast<char**>(words.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) process_ = 0;
  return failure == 0;
}

void PythonHelper::stop() {
  socket_ = Descriptor();
  received_.clear();
  if (process_ == 0) return;
  kill(process_, SIGTERM);
  // Python cannot handle a signal while it is within a library's native code.
  for (const double start = now(); waitpid(process_, nullptr, WNOHANG) == 0;) {
    if (now() - start > 1) kill(process_, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  process_ = 0;
}

Json PythonHelper::receive(ProgressBar* bar) {
  std::array<char, 1 << 16> buffer{};
  std::size_t end = received_.find('\n');
  while (end == std::string::npos) {
    check_interruption();
    if (bar != nullptr) bar->advance(0);
    pollfd readable{socket_.number(), POLLIN, 0};
    if (poll(&readable, 1, 100) <= 0) continue;
    const ssize_t got = recv(socket_.number(), buffer.data(), buffer.size(), 0);
    if (got == 0 || (got < 0 && errno != EINTR)) return {};
    const std::size_t searched = received_.size();
    received_.append(buffer.data(), std::max<ssize_t>(got, 0));
    end = received_.find('\n', searched);
  }
  const Json line = Json::parse(received_.substr(0, end), nullptr, false);
  received_.erase(0, end + 1);
  return line.is_object() ? line : Json();
}

Json PythonHelper::ask(const Json& request, const Log& log) {
  const std::string line = request.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t sent = send(socket_.number(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) break;
    rest.remove_prefix(std::max<ssize_t>(sent, 0));
  }
  std::unique_ptr<ProgressBar> bar;
  for (Json answer = receive(); !answer.is_null(); answer = receive(bar.get())) {
    if (answer.contains("result")) return answer["result"];
    if (answer.contains("refusal")) throw InputError(answer["refusal"].get<std::string>());
    if (answer.contains("failure")) throw std::runtime_error(answer["failure"].get<std::string>());
    if (answer.contains("progress")) {
      const Json& progress = answer["progress"];
      if (!bar) bar = std::make_unique<ProgressBar>(progress.at("task"), 0, ProgressUnit::bytes);
      bar->set(progress.at("done"), progress.at("total"));
    } else {
      log.write(LogLevel::info, answer.value("message", ""));
    }
  }
  // A terminal or a scheduler signals each process in turn, so ours may be about to come.
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  check_interruption();
  throw std::runtime_error("Python was stopped before it had finished; run the command again");
}

}  // namespace turnout
