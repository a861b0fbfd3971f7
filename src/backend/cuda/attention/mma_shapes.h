#pragma once

// The head sizes that the tensor-core kernels are built for. A narrower head is padded with zeros
// to the next size.

namespace turnout::cuda::flash {

/// A warp owns `warp_rows` rows of the result, and loops over the keys (or, for dK and dV, the
/// queries) `step` at a time.
struct Blocking {
  int warp_rows, step;
};

/// A lane has 255 registers, and these keep its sums and scores within 192 of them. 32 rows to a
/// warp are better where they fit, because each ldmatrix then feeds twice the mma instructions. A
/// block's tiles take at most 97 KiB, so an H100's SM holds two blocks.
template <int kHead, int kValue>
struct MmaShape {
  static constexpr int kHeadDim = kHead, kValueDim = kValue;

  static constexpr Blocking kForward{kHead <= 192 ? 32 : 16, 64};
  static constexpr Blocking kQueryGradient{kHead <= 128 ? 32 : 16, kHead == 192 ? 64 : 32};
  static constexpr Blocking kKeyGradient{kHead == 64 ? 32 : 16, kHead == 128   ? 64
                                                                : kHead == 256 ? 16
                                                                               : 32};
  /// dK and dV of 256 columns would fill the registers, so two blocks take half of each.
  static constexpr int kKeyGradientSlices = kHead == 256 ? 2 : 1;
};

template <class... Shapes>
struct ShapeList {};

/// A call takes the first shape that is wide enough for its heads.
using MmaShapes =
    ShapeList<MmaShape<64, 64>, MmaShape<128, 128>, MmaShape<192, 128>, MmaShape<256, 256>>;

}  // namespace turnout::cuda::flash
