#include "core/memory.h"

#include <cstring>

#include "core/numa.h"
#include "core/system.h"

namespace turnout {
namespace {

class HostMemory final : public Memory {
 public:
  HostMemory() : Memory({}) {}

  std::shared_ptr<std::byte> allocate(std::string_view purpose, Index bytes) override {
    const auto pages = std::make_shared<PageBlock>(purpose, bytes);
    interleave_pages({pages->data(), static_cast<std::size_t>(bytes)});
    return {pages, pages->data()};
  }

  void poison(std::span<std::byte> bytes) override {
    if (!bytes.empty()) std::memset(bytes.data(), 0xff, bytes.size());
  }
};

}  // namespace

Memory& host_memory() {
  static HostMemory memory;
  return memory;
}

}  // namespace turnout
