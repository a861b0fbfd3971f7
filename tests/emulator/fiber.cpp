#include "emulator/fiber.h"

#include <ucontext.h>

namespace turnout::emulator {
namespace {

constexpr std::size_t kStackBytes = 32 << 10;

Fiber* starting = nullptr;

// __builtin_longjmp may not be in the function that has the __builtin_setjmp.
[[noreturn, gnu::noinline]] void jump_to(void** buffer) { __builtin_longjmp(buffer, 1); }

}  // namespace

// makecontext only gets onto the new stack once, to mark where the body starts.
Fiber::Fiber(void (*body)()) : stack_(kStackBytes), body_(body) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack_.data(), .ss_flags = 0, .ss_size = stack_.size()};
  makecontext(&context, enter, 0);
  starting = this;
  if (__builtin_setjmp(caller_.words) == 0) setcontext(&context);
}

void Fiber::enter() {
  Fiber* volatile self = starting;
  if (__builtin_setjmp(self->start_at_.words) == 0) jump_to(self->caller_.words);
  self->body_();
}

void Fiber::resume() {
  if (__builtin_setjmp(caller_.words) == 0) jump_to(resume_at_.words);
}

void Fiber::yield() {
  if (__builtin_setjmp(resume_at_.words) == 0) jump_to(caller_.words);
}

}  // namespace turnout::emulator
