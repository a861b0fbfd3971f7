// libFuzzer's entry points: turnout_fuzzer CORPUS [OPTION...], where CORPUS is a folder with a
// harness's name. It is given that harness's seeds.

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "fuzz/harnesses.h"
#include "fuzz/mutation.h"

namespace {

using namespace turnout;
using namespace turnout::testing;

const Harness* chosen = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are libFuzzer's.
extern "C" {

std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

int LLVMFuzzerInitialize(const int* count, char*** words) {
  const Path corpus = *count > 1 ? (*words)[1] : "";
  const auto found = std::ranges::find(harnesses(), corpus.filename().string(), &Harness::name);
  if (found == harnesses().end()) {
    for (const Harness& harness : harnesses()) fmt::print("{}\n", harness.name);
    std::exit(*count > 1 ? 2 : 0);
  }
  chosen = &*found;
  std::filesystem::create_directories(corpus);
  for (int number = 0; const std::string& seed : chosen->seeds())
    OutputFile(corpus / fmt::format("seed-{}", number++)).write(seed);
  return 0;
}

int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const Path folder =
      std::filesystem::temp_directory_path() / fmt::format("turnout-fuzz-{}", getpid());
  chosen->refusal_of({data, size}, folder);
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most,
                                    unsigned seed) {
  std::minstd_rand random(seed);
  if (random() % 2 == 0) return LLVMFuzzerMutate(data, size, most);
  return with_odd_value({data, data + size}, random).copy(reinterpret_cast<char*>(data), most);
}
}
// NOLINTEND(readability-identifier-naming)
