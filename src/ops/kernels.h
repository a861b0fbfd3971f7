#pragma once

#include "ops/adamw.h"
#include "ops/attention.h"
#include "ops/attention_sinks.h"
#include "ops/convolution.h"
#include "ops/dropout.h"
#include "ops/elementwise.h"
#include "ops/expert_steps.h"
#include "ops/norm.h"
#include "ops/permute.h"
#include "ops/pointwise.h"
#include "ops/recurrence.h"
#include "ops/rotary.h"
#include "ops/routing.h"
#include "ops/shared_expert_gate.h"
#include "ops/vocabulary.h"

// The table of kernels that a back end implements. A kernel has its operation's signature, and is
// called once that operation has checked shapes, types and strides. It checks the values of ids and
// offsets itself, since only it can read them.
//
// A kernel's workspace never grows when a size shrinks, because memory is planned at the largest.

#define TURNOUT_FOR_EACH_KERNEL(X) \
  X(copy)                          \
  X(copy_part)                     \
  X(scale_in_place)                \
  X(fill)                          \
  X(fill_normal)                   \
  X(sum_of_squares)                \
  X(pointwise_forward)             \
  X(pointwise_backward)            \
  X(apply_mask)                    \
  X(adamw_update)                  \
  X(rms_norm_forward)              \
  X(rms_norm_backward)             \
  X(fill_rotary_table)             \
  X(rotate_heads_forward)          \
  X(rotate_heads_backward)         \
  X(rotate_in_place)               \
  X(embed_forward)                 \
  X(embed_backward)                \
  X(head_cross_entropy)            \
  X(matmul)                        \
  X(project)                       \
  X(sum_columns)                   \
  X(grouped_forward)               \
  X(grouped_weight_gradient)       \
  X(attention_forward)             \
  X(attention_backward)            \
  X(add_sinks)                     \
  X(sink_gradient_terms)           \
  X(convolve_forward)              \
  X(convolve_backward)             \
  X(scan_documents)                \
  X(route_forward)                 \
  X(route_backward)                \
  X(jitter)                        \
  X(update_router_bias)            \
  X(mix_residual_forward)          \
  X(mix_residual_backward)         \
  X(gate_shared_forward)           \
  X(gate_shared_backward)          \
  X(plan_routes)                   \
  X(expert_steps)                  \
  X(place_routes)                  \
  X(find_destinations)             \
  X(keep_own_routes)               \
  X(gather_rows)                   \
  X(sum_rows)

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define TURNOUT_KERNEL_MEMBER(name) decltype(&::turnout::name) name;
/// Within a back end's namespace, these declare its kernel of that name and list it in its table.
#define TURNOUT_DECLARE_KERNEL(name) decltype(::turnout::name) name;
#define TURNOUT_LIST_KERNEL(name) name,
// NOLINTEND(bugprone-macro-parentheses)

namespace turnout {

struct Kernels {
  TURNOUT_FOR_EACH_KERNEL(TURNOUT_KERNEL_MEMBER)
};

inline const Kernels& kernels_of(const Context& context) { return context.backend().kernels(); }

}  // namespace turnout
