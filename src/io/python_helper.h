#pragma once

#include "core/log.h"
#include "core/progress.h"
#include "io/json.h"

namespace turnout {

class NoPython : public InputError {
 public:
  using InputError::InputError;
};

/// The Python package in a process of its own, for what needs Hugging Face's libraries or a
/// tracker's client. Requests and answers are lines of JSON; python/turnout/_helper is the other
/// side.
class PythonHelper {
 public:
  /// Throws NoPython if the package is not found. `purpose` starts that message, as in "tokenising
  /// a.txt".
  explicit PythonHelper(const std::string& purpose);
  PythonHelper(const PythonHelper&) = delete;
  PythonHelper& operator=(const PythonHelper&) = delete;
  ~PythonHelper() { stop(); }

  /// `log` gets what it says on the way, and a ProgressBar how far it has come. It can be
  /// interrupted.
  Json ask(const Json& request, const Log& log = {});

  /// For a caller that is itself Python: its interpreter, and the folder that holds the package.
  static void prefer(std::string python, std::string folder);

  // A path need not be UTF-8, so it is sent as a list of bytes.
  static Json json_from(const Path& path);
  static Path path_from(const Json& bytes);

 private:
  bool start(const std::string& python, const std::string& folder);
  void stop();
  /// Returns null once the Python process has gone. `bar` is kept fresh while it waits.
  Json receive(ProgressBar* bar = nullptr);

  Descriptor socket_;
  int process_ = 0;
  std::string received_;
};

}  // namespace turnout
