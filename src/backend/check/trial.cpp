#include "backend/check/trial.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/random.h"

namespace turnout::check {
namespace {

constexpr Index kGapBytes = 1024;
constexpr std::byte kPoison{0xff};

double value_at(const std::byte* data, DType dtype, Index i) {
  const auto read = [&]<class T>(T value) {
    std::memcpy(&value, data + i * Index{sizeof value}, sizeof value);
    return value;
  };
  switch (dtype) {
    case DType::f32:
      return read(float{});
    case DType::bf16:
      return read(Bf16{}).widen();
    case DType::i64:
      return static_cast<double>(read(Index{}));
    case DType::f64:
      return read(double{});
    case DType::u8:
      return read(std::uint8_t{});
    case DType::u16:
      return read(std::uint16_t{});
  }
  return NAN;
}

// Both the largest error and the errors' L2 norm must be small beside the values', so that neither
// one wrong element nor many slightly wrong ones pass.
std::optional<std::string> difference_of_values(const std::byte* got, const std::byte* want,
                                                DType dtype, Index count, double tolerance) {
  double largest = 0, largest_error = 0, squares = 0, squared_errors = 0;
  Index worst = 0;
  for (Index i = 0; i < count; ++i) {
    const double ours = value_at(got, dtype, i), theirs = value_at(want, dtype, i);
    if (std::isnan(ours) && std::isnan(theirs)) continue;
    const double error = std::isnan(ours - theirs) ? INFINITY : std::abs(ours - theirs);
    if (error > largest_error) {
      largest_error = error;
      worst = i;
    }
    if (std::isinf(error)) break;
    largest = std::max(largest, std::abs(theirs));
    squares += theirs * theirs;
    squared_errors += error * error;
  }
  if (largest_error <= tolerance * largest && squared_errors <= tolerance * tolerance * squares) {
    return {};
  }
  return fmt::format("[{}] is {:.7g} where the CPU has {:.7g}", worst, value_at(got, dtype, worst),
                     value_at(want, dtype, worst));
}

}  // namespace

Trial::Trial(const Context& like, DType precision, Aim aim, Body body)
    : Trial(like.in_mode(Mode::real), precision, aim) {
  Trial dry(like.in_mode(Mode::dry_run), precision, aim);
  body(dry);
  block_bytes_ = dry.used_bytes();
  block_ = context_.backend().memory().allocate("a check of the kernels", block_bytes_);
  context_.workspace().reserve(dry.context_.workspace().peak_bytes());
  if (aim == Aim::compare) context_.workspace().poison();
}

void Trial::perform(Body body) {
  context_.backend().memory().poison({block_.get(), static_cast<std::size_t>(block_bytes_)});
  body(*this);
  context_.backend().synchronize();
}

Index Trial::used_bytes() const {
  return round_up(buffers_.empty() ? 0 : buffers_.back().end(), kGapBytes) + kGapBytes;
}

Tensor Trial::place(std::string name, Role role, DType dtype, const Shape& shape,
                    double tolerance) {
  const Index first = used_bytes();
  buffers_.push_back({std::move(name), role, dtype, first, shape.elements(), tolerance});
  expect(context_.is_dry_run() || used_bytes() <= block_bytes_);
  const Tensor tensor(block_ ? block_.get() + first : nullptr, dtype, shape,
                      context_.backend().memory().traits.device);
  if (role != Role::scratch) timing_.bytes += static_cast<double>(tensor.bytes());
  return tensor;
}

// Drawing is slow beside copying, so long buffers repeat their values. The period is a prime, so
// that rows still differ.
void Trial::draw(const Tensor& tensor, Spread spread) {
  if (context_.is_dry_run()) return;
  constexpr Index kPeriod = 65521;
  const Index size = tensor.elements(), period = std::min(size, kPeriod);
  const CounterRng random(0, std::ssize(buffers_), "kernel check");
  std::vector<float> wide(period + 1);
  std::vector<Bf16> rounded(period);
  for (Index i = 0; i < period; ++i) {
    if (i % 2 == 0) std::tie(wide[i], wide[i + 1]) = random.normal_pair(i / 2);
    wide[i] = spread.mean + spread.deviation * wide[i];
    rounded[i] = Bf16::round(wide[i]);
  }
  void* values = tensor.dtype() == DType::bf16 ? static_cast<void*>(rounded.data()) : wide.data();
  for (Index first = 0; first < size; first += period) {
    const Index count = std::min(period, size - first);
    context_.backend().upload({values, tensor.dtype(), {count}},
                              tensor.flattened().slice(0, first, count));
  }
}

Tensor Trial::input(DType dtype, const Shape& shape, Spread spread) {
  const Tensor tensor = place("an input", Role::input, dtype, shape);
  draw(tensor, spread);
  return tensor;
}

Tensor Trial::input(const Tensor& values) {
  const Tensor tensor = place("an input", Role::input, values.dtype(), values.shape());
  if (!context_.is_dry_run()) context_.backend().upload(values, tensor);
  return tensor;
}

Tensor Trial::integers(std::vector<Index> values) {
  return input({values.data(), DType::i64, {std::ssize(values)}});
}

// Two results may round to neighbouring values at each rounding. A tensor core truncates its sums,
// so their error can grow with the depth itself, and not only with its root.
Tensor Trial::output(std::string_view name, DType dtype, const Shape& shape, Slack slack,
                     Write write, Spread spread) {
  constexpr double kUlpOfF32 = 0x1p-23, kUlpOfBf16 = 0x1p-7, kOfFunctions = 256 * kUlpOfF32;
  const double tolerance = slack.roundings * (precision_ == DType::bf16 ? kUlpOfBf16 : kUlpOfF32) +
                           static_cast<double>(slack.depth) * kUlpOfF32 + kOfFunctions;
  const Tensor tensor =
      place(std::string(name), Role::output, dtype, shape, dtype == DType::i64 ? 0 : tolerance);
  if (write == Write::overwrite) return tensor;
  draw(tensor, spread);
  timing_.bytes += static_cast<double>(tensor.bytes());
  return tensor;
}

Tensor Trial::scratch(DType dtype, const Shape& shape) {
  return place("a scratch buffer", Role::scratch, dtype, shape);
}

void Trial::run(FunctionRef<void()> operation, const Cost& cost) {
  timing_.flops = cost.flops;
  timing_.bytes = cost.bytes.value_or(timing_.bytes);
  operation();
  if (aim_ != Aim::time || context_.is_dry_run()) return;

  // All the calls are queued before any is waited for, so that the GPU does not wait for the host.
  constexpr int kCalls = 9;
  Stream& stream = context_.backend().stream();
  std::vector<std::shared_ptr<Event>> marks{stream.record(Timing::on)};
  for (int call = 0; call < kCalls; ++call) {
    operation();
    marks.push_back(stream.record(Timing::on));
  }
  marks.back()->wait();
  std::vector<double> seconds(kCalls);
  for (int call = 0; call < kCalls; ++call) {
    seconds[call] = marks[call + 1]->seconds() - marks[call]->seconds();
  }
  std::ranges::sort(seconds);
  timing_.seconds = seconds[kCalls / 2];
}

std::vector<std::byte> Trial::download() const {
  std::vector<std::byte> bytes(block_bytes_);
  const Shape words{block_bytes_ / size_of(DType::i64)};
  Backend& backend = context_.backend();
  backend.download({block_.get(), DType::i64, words, backend.memory().traits.device},
                   {bytes.data(), DType::i64, words});
  return bytes;
}

std::optional<std::string> Trial::difference_from(const Trial& reference) const {
  expect(block_bytes_ == reference.block_bytes_);
  expect(reference.context_.backend().memory().traits.device == Device::cpu);
  const std::vector<std::byte> bytes = download();
  const auto is_untouched = [&](Index first, Index end) {
    return std::count(bytes.begin() + first, bytes.begin() + end, kPoison) == end - first;
  };
  if (!is_untouched(0, kGapBytes)) return "it wrote before its first buffer";
  for (const Buffer& buffer : buffers_) {
    if (!is_untouched(buffer.end(), round_up(buffer.end(), kGapBytes) + kGapBytes)) {
      return fmt::format("it wrote into the gap after {}", buffer.name);
    }
    const std::byte *got = bytes.data() + buffer.first,
                    *want = reference.block_.get() + buffer.first;
    if (buffer.role == Role::scratch || std::memcmp(got, want, buffer.end() - buffer.first) == 0) {
      continue;
    }
    if (buffer.role == Role::input) return "it changed an input";
    if (const auto difference =
            difference_of_values(got, want, buffer.dtype, buffer.elements, buffer.tolerance)) {
      return buffer.name + *difference;
    }
  }
  return {};
}

}  // namespace turnout::check
