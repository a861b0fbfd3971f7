#pragma once

#include "io/files.h"

namespace turnout {

/// How much of a model is read. Each part includes those before it.
enum class ModelPart : std::uint8_t { config, tokenizer, weights };

/// Whether it is like owner/name or owner/name@revision, and nothing here is called `owner`.
bool is_hub_id(const std::string& name);

/// Downloads the files that `part` needs, and returns the model's folder in Hugging Face's cache.
Path fetch_from_hub(const std::string& id, ModelPart part);

}  // namespace turnout
