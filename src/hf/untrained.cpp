#include "hf/untrained.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "hf/weights/plain_parameters.h"

namespace turnout {
namespace {

using Row = std::vector<float>;

double dot(const Row& first, const Row& second) {
  return std::inner_product(first.begin(), first.end(), second.begin(), 0.0);
}

Row read_row(const ValueReader& reader, Index number, Index width) {
  Row row(width);
  reader(number * width, row);
  return row;
}

double median_norm(const ValueReader& reader, const Shape& shape) {
  constexpr Index kSampled = 255;
  std::vector<double> norms;
  for (Index i = 0; i < kSampled; ++i) {
    const Row row = read_row(reader, i * shape[0] / kSampled, shape[1]);
    norms.push_back(std::sqrt(dot(row, row)));
  }
  std::ranges::nth_element(norms, norms.begin() + kSampled / 2);
  return norms[kSampled / 2];
}

}  // namespace

bool has_untrained_router(const ModelSource& source) {
  const PlainParameters parameters(source.config.spec);
  const auto stack = std::ranges::find(parameters.all(), Role::expert_down, &Parameter::role);
  if (stack == parameters.all().end() || stack->shape[0] < 2) return false;
  const ValueReader reader = source.weights->reader(*stack);
  const Index each = stack->shape[1] * stack->shape[2];
  return read_row(reader, 0, each) == read_row(reader, 1, each);
}

std::vector<Index> untrained_tokens(const ModelSource& source, const std::string& matrix) {
  // Instruction tuning leaves SmolLM2's turn markers at a cosine of 0.993 with its unused tokens.
  constexpr double kVanishedNorm = 0.05, kTwinCosine = 0.999;
  // Untrained rows are nearly all alike, so a few of them are enough to compare with.
  constexpr Index kMostCompared = 64;
  const ModelSpec& spec = source.config.spec;
  const Parameter table{ParameterSpec::matrix(matrix, spec.vocabulary, spec.hidden)};
  std::vector<Index> ids = source.tokenizer.added_tokens();
  std::erase_if(ids, [&](Index id) { return id >= table.shape[0]; });
  if (ids.empty()) return {};

  const ValueReader reader = source.weights->reader(table);
  std::map<Index, std::pair<Row, double>> compared;  // Rows with their norms, by token.
  const auto compare_with = [&](Index id) {
    const Row row = read_row(reader, id, table.shape[1]);
    compared[id] = {row, std::sqrt(dot(row, row))};
  };
  const Index count = std::min(std::ssize(ids), kMostCompared);
  for (Index i = 0; i < count; ++i) compare_with(ids[i * std::ssize(ids) / count]);
  compare_with(table.shape[0] - 1);

  const double typical_norm = median_norm(reader, table.shape);
  std::erase_if(ids, [&](Index id) {
    const Row row = read_row(reader, id, table.shape[1]);
    const double norm = std::sqrt(dot(row, row));
    const auto is_twin = [&](const auto& other) {
      const auto& [its_row, its_norm] = other.second;
      return other.first != id && dot(row, its_row) > kTwinCosine * norm * its_norm;
    };
    return norm > kVanishedNorm * typical_norm && std::ranges::none_of(compared, is_twin);
  });
  return ids;
}

}  // namespace turnout
