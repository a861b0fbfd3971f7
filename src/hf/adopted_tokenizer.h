#pragma once

#include "hf/source.h"

namespace turnout {

/// Gives a model that has no weights the tokenizer of a folder, a hub id or a tokenizer.json, with
/// its vocabulary's size and its special tokens. It runs Python.
void adopt_tokenizer(ModelSource& model, const std::string& name);
/// Changes when the files that decide its ids do. `adopt_tokenizer` leaves it in the model too.
std::string fingerprint_of_tokenizer(const std::string& name);

}  // namespace turnout
