#pragma once

/// Marks a function that both the host and GPU kernels call, and that cannot be constexpr because
/// it uses <cmath>.
#ifdef __CUDACC__
#define TURNOUT_HOST_DEVICE __host__ __device__ inline
#else
#define TURNOUT_HOST_DEVICE inline
#endif
