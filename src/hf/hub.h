#pragma once

#include "io/files.h"

namespace turnout {

/// How much of a model is read.
enum class ModelPart : std::uint8_t { config, tokenizer, weights };

/// Whether it is like owner/name or owner/name@revision, and nothing here is called `owner`.
bool is_hub_id(const std::string& name);

/// Its folder in Hugging Face's cache, with that part and those before it.
Path fetch_from_hub(const std::string& id, ModelPart part);

}  // namespace turnout
