#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <string>

#include "io/files.h"

namespace turnout::testing {

/// A test with a folder of its own.
class ScratchTest : public ::testing::Test {
 protected:
  ScratchTest() { std::filesystem::create_directories(folder); }
  ~ScratchTest() override { std::filesystem::remove_all(folder); }

  Path write(const std::string& name, std::string_view bytes) const {
    std::filesystem::create_directories((folder / name).parent_path());
    OutputFile(folder / name).write(bytes);
    return folder / name;
  }

  static std::string read(const Path& path) { return read_file(path, Index{1} << 30); }

  const Path folder =
      std::filesystem::temp_directory_path() / ("turnout-test-" + std::to_string(getpid()));
};

/// An llm.c shard. `Token` is std::uint16_t or std::uint32_t.
template <class Token>
std::string shard_of(const std::vector<Token>& tokens) {
  std::vector<std::int32_t> header(256);
  header[0] = sizeof(Token) == 2 ? 20240520 : 20240801;
  header[1] = sizeof(Token) == 2 ? 1 : 7;
  header[2] = static_cast<std::int32_t>(tokens.size());
  return std::string(reinterpret_cast<const char*>(header.data()), 1024) +
         std::string(reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(Token));
}

/// One dense layer and one sparse, with tied embeddings and awkward sizes. `more` is further keys.
inline std::string small_config(const std::string& more = "") {
  return R"({"model_type": "qwen3_moe", "vocab_size": 256, "hidden_size": 12, "head_dim": 6,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 3,
    "num_experts_per_tok": 2, "moe_intermediate_size": 5, "intermediate_size": 7,
    "mlp_only_layers": [0], "tie_word_embeddings": true, "max_position_embeddings": 16,
    "initializer_range": 0.3)" +
         (more.empty() ? "" : ", " + more) + "}";
}

}  // namespace turnout::testing
