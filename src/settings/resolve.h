#pragma once

#include "hf/source.h"
#include "settings/given.h"

// The defaults that depend on something else, in the order in which they become known. Each leaves
// a value that was given alone.

namespace turnout {

/// Refuses options that name no data.
void default_out(Options& options);
/// A `seq_len` that was given is also the default of `max_len`.
void default_seq_len(Options& options, const ModelConfig& config);
/// `longest` is the length of the longest chat, or 0.
void default_max_len(Options& options, Index longest);
/// `sequences` is 0 if there is other data to validate on.
void default_held_out(Options& options, Index sequences);
/// `chat_sequences` is 0 unless the data has chats.
void default_batch(Options& options, Index chat_sequences);
/// `seq_len`, `max_len`, `batch` and `microbatch`, for want of data.
void default_sizes(Options& options, const ModelConfig& config);
/// `is_trained` is false for a random start.
void default_training(Options& options, const ModelConfig& config, bool is_trained,
                      Index training_sequences, Index validation_sequences);

}  // namespace turnout
