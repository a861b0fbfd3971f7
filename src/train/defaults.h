#pragma once

#include "model/files/source.h"
#include "train/options.h"

// The defaults that depend on something else, in the order in which they become known. Each leaves
// a value that was given alone.

namespace turnout {

/// Refuses options that name no data.
void default_out(Options& options);
void default_seq_len(Options& options, const ModelConfig& config);
/// Whether the end of `data` is for validation, if there is enough of it.
bool may_hold_out(const Options& options);
void default_held_out(Options& options, Index sequences);
/// `chat_sequences` is 0 unless the data has chats.
void default_batch(Options& options, Index chat_sequences);
/// `seq_len`, `batch` and `microbatch`, for want of data.
void default_sizes(Options& options, const ModelConfig& config);
/// `is_trained` is false for a random start.
void default_training(Options& options, const ModelConfig& config, bool is_trained,
                      Index training_sequences, Index validation_sequences);

}  // namespace turnout
