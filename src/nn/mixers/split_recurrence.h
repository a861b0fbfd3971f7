#pragma once

#include "nn/sequence_split.h"
#include "ops/convolution.h"
#include "ops/recurrence.h"

// Recurrences and convolutions under context parallelism. These stand in for the operations of the
// same names, and their tensors have the slice's tokens.
//
// Where a document goes on into the next slice, its state is passed there, and that state's
// gradient comes back. A rank first scans the documents that need nothing from its neighbour, so
// only the slices of one long document run one after another.

namespace turnout {

/// `recurrence.first_state` is room for the state that arrives. The backward pass needs it again.
void recurrence_forward(Context& context, const SequenceSplit& split, const Recurrence& recurrence,
                        const Tensor& out);
void recurrence_backward(Context& context, const SequenceSplit& split, const Recurrence& recurrence,
                         const Tensor& d_out, const RecurrenceGradients& gradients);

/// These fetch the halo: the taps - 1 rows before the slice.
void convolve_forward(Context& context, const SequenceSplit& split,
                      const CausalConvolution& convolution, const Tensor& out);
void convolve_backward(Context& context, const SequenceSplit& split,
                       const CausalConvolution& convolution, const Tensor& d_out,
                       const Tensor& d_input, const Tensor& d_weight, Write write);

}  // namespace turnout
