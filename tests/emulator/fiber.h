#pragma once

#include <vector>

namespace turnout::emulator {

/// A stack that takes turns with its caller's. A switch makes no system call, as swapcontext's
/// would: a kernel makes millions of them.
class Fiber {
 public:
  explicit Fiber(void (*body)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  /// The next `resume` starts the body afresh, wherever it had got to.
  void restart() { resume_at_ = start_at_; }
  /// Runs it until it yields. The body must not return.
  void resume();
  /// Returns to the caller of `resume`. Only the body may call it.
  void yield();

 private:
  struct JumpBuffer {
    void* words[5];
  };

  static void enter();

  std::vector<char> stack_;
  void (*body_)();
  JumpBuffer start_at_{}, resume_at_{}, caller_{};
};

}  // namespace turnout::emulator
