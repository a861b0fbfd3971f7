#pragma once

#include "io/json.h"

namespace turnout {

/// A tokenizer.json whose ids are the bytes of UTF-8 text.
Json byte_tokenizer();
bool encodes_bytes(const Json& tokenizer);

}  // namespace turnout
