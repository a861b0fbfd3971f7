#pragma once

#include <cstdint>

namespace turnout {

/// What a model is run for. Only training has a backward pass, and only generation a KV cache.
enum class Purpose : std::uint8_t { train, score, generate };

}  // namespace turnout
