#include <cstdlib>

namespace turnout {
namespace {

// So that device=auto means the CPU on any machine. Tests of the CUDA back end name the emulator.
[[maybe_unused]] const int gpus_are_hidden = setenv("CUDA_VISIBLE_DEVICES", "", 1);

}  // namespace
}  // namespace turnout
