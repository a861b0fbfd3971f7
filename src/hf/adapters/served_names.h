#pragma once

#include "hf/config/family.h"
#include "io/codecs.h"
#include "model/spec.h"
#include "nn/parameter.h"

// Where servers look for an adapter's factors. PEFT's stacked experts suit few of them.

namespace turnout {

Codec server_codec(codec::Field<Server> target);
std::string name_of(Server server);

/// A module whose `lora_A` and `lora_B` adapt a matrix, or some rows of a stack of experts.
struct ServedModule {
  std::string name;
  Range experts{0, 1};
  bool has_expert_axis = false;
  Range rows{};  // Of each expert's matrix: the first, and how many.
  Index row_step = 1;

  /// A is [rank, inputs] and B is [rows, rank], after any expert axis.
  Shape shape_of(const Parameter& matrix, Role factor, Index rank) const;
  std::string tensor_name(Role factor) const;
  /// Where a row of its B is among those of the whole B, in which each expert has `outputs`.
  Index row_in_stack(Index row, Index outputs) const {
    return (experts.first + row / rows.count) * outputs + rows.first + row % rows.count * row_step;
  }
};

/// The modules that together cover `matrix`, whose names start with `trunk`. Gate and up come as
/// two modules for most families, which then both have the stack's A.
std::vector<ServedModule> served_modules(const Parameter& matrix, const ModelSpec& model,
                                         const ServedNames& names, std::string_view trunk);

ServedNames served_names(const Family& family, Server server);

}  // namespace turnout
