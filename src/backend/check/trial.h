#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/self_check.h"
#include "core/function_ref.h"

namespace turnout::check {

/// How far two correct results may be apart.
struct Slack {
  int roundings = 0;  // How often the result has been rounded to the run's precision.
  Index depth = 1;    // The length of its longest sum in f32.
};

/// The normal distribution that a buffer's values are drawn from.
struct Spread {
  float deviation = 1, mean = 0;
};

/// The least FLOPs and memory traffic of an operation. By default its bytes are those of the
/// trial's buffers.
struct Cost {
  double flops = 0;
  std::optional<double> bytes{};
};

/// One run of a case on one back end. Its buffers lie in one block, with gaps between them, and all
/// that is not given a value starts as NaN. The same calls give the same layout and the same values
/// on every back end. The host touches the block only by uploading and downloading.
class Trial {
 public:
  using Body = FunctionRef<void(Trial&)>;
  enum class Aim : std::uint8_t { compare, time };

  /// Takes the memory that a dry run of `body` asks for, on the back end of `like`.
  Trial(const Context& like, DType precision, Aim aim, Body body);

  /// Calls `body`, and waits for its work.
  void perform(Body body);
  /// Describes any difference from the CPU's trial of the same case, once both are performed.
  std::optional<std::string> difference_from(const Trial& reference) const;
  const KernelTiming& timing() const { return timing_; }

  // The rest is for the cases.

  Context& context() { return context_; }
  /// Makes a random input, which the operation must not change.
  Tensor input(DType dtype, const Shape& shape, Spread spread = {});
  /// Makes an input with the values of a contiguous host tensor.
  Tensor input(const Tensor& values);
  Tensor integers(std::vector<Index> values);
  /// Makes an output, which is compared. Where the CPU leaves it unwritten, so must the GPU. With
  /// `accumulate` it starts with random values.
  Tensor output(std::string_view name, DType dtype, const Shape& shape, Slack slack = {},
                Write write = Write::overwrite, Spread spread = {});
  /// Makes a buffer whose contents are not compared.
  Tensor scratch(DType dtype, const Shape& shape);
  /// Runs the operation that the case is about. To time it, it is run several times.
  void run(FunctionRef<void()> operation, const Cost& cost = {});

 private:
  enum class Role : std::uint8_t { input, output, scratch };

  struct Buffer {
    std::string name;
    Role role;
    DType dtype;
    Index first, elements;  // `first` is in bytes.
    double tolerance;

    Index end() const { return first + elements * size_of(dtype); }
  };

  Trial(Context context, DType precision, Aim aim)
      : context_(std::move(context)), precision_(precision), aim_(aim) {}

  Tensor place(std::string name, Role role, DType dtype, const Shape& shape, double tolerance = 0);
  void draw(const Tensor& tensor, Spread spread);
  Index used_bytes() const;
  std::vector<std::byte> download() const;

  Context context_;
  DType precision_;
  Aim aim_;
  std::shared_ptr<std::byte> block_;
  Index block_bytes_ = 0;
  std::vector<Buffer> buffers_;
  KernelTiming timing_;
};

}  // namespace turnout::check
