#pragma once

/// For a function in a header that GPU kernels call too, and that <cmath> keeps from being
/// constexpr.
#ifdef __CUDACC__
#define TURNOUT_HOST_DEVICE __host__ __device__ inline
#else
#define TURNOUT_HOST_DEVICE inline
#endif
