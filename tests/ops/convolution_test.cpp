#include "ops/convolution.h"

#include "ops/elementwise.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

class Convolutions : public KernelTest {};

TEST_P(Convolutions, EachDocumentIsPaddedWithZerosOfItsOwn) {
  for (const auto& [channels, taps] : {std::pair<Index, Index>{261, 4}, {8, 2}}) {
    std::vector<Index> positions;
    // The CPU's first block of tokens ends within a document, and its second just after one begins.
    for (const Index length : {2, 1, 132, 120, 5}) {
      for (Index i = 0; i < length; ++i) positions.push_back(i);
    }
    const Shape shape{std::ssize(positions), channels};
    const CausalConvolution convolution{random(shape.with(1, channels + 3)).slice(1, 3, channels),
                                        random({channels, taps}, DType::f32),
                                        random({channels}, DType::f32), integers(positions)};
    const Tensor out = empty(shape), d_out = random(shape), d_input = empty(shape),
                 d_weight = empty({channels, taps}, DType::f32);
    run_on_any_threads({out, d_input, d_weight}, [&](Context& own) {
      convolve_forward(own, convolution, out);
      for (const Write write : {Write::overwrite, Write::accumulate})
        convolve_backward(own, convolution, d_out, d_input, d_weight, write);
    });

    Array x = convolution.input, weight = convolution.weight, bias = convolution.bias, dy = d_out;
    Array want(shape), want_d_input(shape), twice_d_weight(weight.shape());
    for (Index t = 0; t < shape[0]; ++t) {
      for (Index c = 0; c < channels; ++c) {
        want(t, c) = bias(c);
        for (Index tap = 0; tap < taps; ++tap) {
          const Index source = t - (taps - 1) + tap;
          if (source < t - positions[t]) continue;
          want(t, c) += weight(c, tap) * x(source, c);
          want_d_input(source, c) += weight(c, tap) * dy(t, c);
          twice_d_weight(c, tap) += 2 * x(source, c) * dy(t, c);
        }
      }
    }
    EXPECT_TRUE(close(out, want, tolerance(1)));
    EXPECT_TRUE(close(d_input, want_d_input, tolerance(1)));
    EXPECT_TRUE(close(d_weight, twice_d_weight, tolerance(0)));
  }
}

TEST_P(Convolutions, CachedRowsAreReadOnlyAsFarAsThePositionReaches) {
  const Tensor input = random({5, 9}), weight = random({9, 4}, DType::f32), want = empty({3, 9}),
               got = empty({2, 9});
  fill(context, input.slice(0, 0, 2), NAN);
  convolve_forward(context, {input.slice(0, 2, 3), weight, {}, integers({0, 1, 2})}, want);
  convolve_forward(context, {input, weight, {}, integers({1, 2})}, got);
  EXPECT_TRUE(close(got, want.slice(0, 1, 2), 0));
}

TURNOUT_ON_EVERY_KERNEL(Convolutions);

}  // namespace

}  // namespace turnout::testing
