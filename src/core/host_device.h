#pragma once

/// Marks a function that both the host and GPU kernels call, and that cannot be constexpr because
/// it uses <cmath>.
#ifdef __CUDACC__
#define TURNOUT_HOST_DEVICE __host__ __device__ inline
#else
#define TURNOUT_HOST_DEVICE inline
#endif

/// Marks a function that nvcc compiles only for the GPU, and that other compilers take as it is.
#ifdef __CUDACC__
#define TURNOUT_DEVICE __device__ __forceinline__
#else
#define TURNOUT_DEVICE inline
#endif
