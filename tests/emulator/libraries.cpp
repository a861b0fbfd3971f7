#include "emulator/libraries.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "backend/cuda/gemm/instances.h"

namespace turnout::emulator {
namespace {

// Element (i, j) is at i · i_stride + j · j_stride.
struct Strided {
  const void* data;
  DType dtype;
  Index i_stride, j_stride;

  float get(Index i, Index j) const {
    const Index at = i * i_stride + j * j_stride;
    return dtype == DType::f32 ? static_cast<const float*>(data)[at]
                               : static_cast<const Bf16*>(data)[at].widen();
  }

  void set(Index i, Index j, float value) const {
    const Index at = i * i_stride + j * j_stride;
    if (dtype == DType::f32) {
      static_cast<float*>(const_cast<void*>(data))[at] = value;
    } else {
      static_cast<Bf16*>(const_cast<void*>(data))[at] = Bf16::round(value);
    }
  }

  bool is_aligned() const {
    const Index leading = std::max(i_stride, j_stride) * size_of(dtype);
    return (reinterpret_cast<std::intptr_t>(data) | leading) % cuda::kPackBytes == 0;
  }
};

// out [m, n] = alpha · a [m, k] · b [n, k]ᵀ + beta · out. With beta 0, `out` is not read.
struct Gemm {
  Index m, n, k;
  Strided a, b, out;
  float alpha, beta;

  bool is_aligned() const { return a.is_aligned() && b.is_aligned() && out.is_aligned(); }

  void run() const {
    std::vector<float> right(k * n), sums(n);
    for (Index i = 0; i < k * n; ++i) right[i] = b.get(i % n, i / n);
    for (Index row = 0; row < m; ++row) {
      std::ranges::fill(sums, 0);
      for (Index depth = 0; depth < k; ++depth) {
        const float left = a.get(row, depth);
        for (Index column = 0; column < n; ++column)
          sums[column] += left * right[depth * n + column];
      }
      for (Index column = 0; column < n; ++column) {
        out.set(row, column, alpha * sums[column] + (beta == 0 ? 0 : beta * out.get(row, column)));
      }
    }
  }
};

Strided operand(const void* data, DType dtype, bool runs_along_k, Index stride) {
  return {data, dtype, cuda::offset_in(runs_along_k, stride, 1, 0),
          cuda::offset_in(runs_along_k, stride, 0, 1)};
}

Gemm gemm_of(const cuda::DenseGemm& p) {
  return {p.m,
          p.n,
          p.k,
          operand(p.a, p.input, p.transposes_a, p.lda),
          operand(p.b, p.input, !p.transposes_b, p.ldb),
          {p.c, p.output, 1, p.ldc},
          p.alpha,
          p.beta};
}

}  // namespace

cuda::Failure refusal_of(const cuda::DenseGemm& call) {
  if (std::min({call.m, call.n, call.k}) < 1) return "cuBLASLt: a dimension is empty";
  if (call.lda < (call.transposes_a ? call.k : call.m) ||
      call.ldb < (call.transposes_b ? call.n : call.k) || call.ldc < call.m) {
    return "cuBLASLt: a leading dimension is shorter than a column";
  }
  if (call.input == DType::f32 && call.output != DType::f32) {
    return "cuBLASLt: f32 inputs have no bf16 output";
  }
  return gemm_of(call).is_aligned() ? nullptr : "cuBLASLt: a matrix is misaligned";
}

cuda::Failure refusal_of(const cuda::GroupedGemm& call) {
  if (call.instance >= std::ssize(cuda::kInstances)) return "CUTLASS: there is no such kernel";
  return call.groups > 0 && call.multiprocessors > 0 ? nullptr : "CUTLASS: the grid is empty";
}

cuda::Failure refusal_of(const cuda::RadixSort& sort) {
  const bool overlaps = sort.keys == sort.sorted_keys || sort.values == sort.sorted_values;
  if (overlaps) return "CUB: a sort's input is its output";
  return sort.bits > 0 && sort.bits <= 8 * sort.key_bytes ? nullptr
                                                          : "CUB: the keys lack those bits";
}

cuda::Failure execute(const cuda::DenseGemm& call) {
  gemm_of(call).run();
  return nullptr;
}

cuda::Failure execute(const cuda::GroupedGemm& call) {
  const cuda::GemmKind kind = cuda::kInstances.at(call.instance).kind;
  const cuda::GroupProblems& problems = call.problems;
  const DType out = kind == cuda::GemmKind::weight_gradient_f32 ? DType::f32 : DType::bf16;
  for (int group = 0; group < call.groups; ++group) {
    const std::int32_t* shape = problems.shapes + 3 * group;
    const Gemm gemm{
        shape[0],
        shape[1],
        shape[2],
        operand(problems.a[group], DType::bf16, a_runs_along_k(kind), problems.a_strides[group]),
        operand(problems.b[group], DType::bf16, b_runs_along_k(kind), problems.b_strides[group]),
        {problems.out[group], out, problems.out_strides[group], 1},
        call.alpha,
        call.beta};
    // Each operand's contiguous extent must be whole vectors too.
    const Index extents = (a_runs_along_k(kind) ? gemm.k : gemm.m) | gemm.n;
    if (!gemm.is_aligned() || extents % cuda::kPackElements != 0) {
      return "CUTLASS: a group is misaligned";
    }
    if (gemm.k <= 0) return "CUTLASS: a group has no depth";
    if (gemm.m > 0) gemm.run();
  }
  return nullptr;
}

cuda::Failure execute(const cuda::RadixSort& sort) {
  const auto key_at = [&](int i) {
    return static_cast<const char*>(sort.keys) + i * sort.key_bytes;
  };
  std::vector<int> order(sort.count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int i) {
    std::uint64_t key = 0;
    std::memcpy(&key, key_at(i), sort.key_bytes);
    return key << (64 - sort.bits);
  });
  for (int i = 0; i < sort.count; ++i) {
    std::memcpy(static_cast<char*>(sort.sorted_keys) + i * sort.key_bytes, key_at(order[i]),
                sort.key_bytes);
    sort.sorted_values[i] = sort.values[order[i]];
  }
  return nullptr;
}

}  // namespace turnout::emulator
