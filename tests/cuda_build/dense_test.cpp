// The real cuBLASLt makes the descriptors, and reads them back. The three calls that need a GPU are
// mocks.

#include "backend/cuda/device/dense.h"

#include <cublasLt.h>
#include <gtest/gtest.h>

#include <thread>

#include "backend/cuda/device/shared_library.h"
#include "cuda_build/mocks.h"

namespace turnout::testing {
namespace {

using Layout = std::array<Index, 4>;  // Type, rows, columns and leading dimension.

struct SeenGemm {
  cublasLtHandle_t handle;
  std::array<Index, 4> operation;  // The types of the sum and the scales, and the transpositions.
  std::array<Layout, 4> layouts;
  std::array<const void*, 5> pointers;
  float alpha, beta;
  std::uint64_t algorithm;
  Index multiprocessors;
};

std::atomic<int> handles_made = 0, questions = 0;
thread_local SeenGemm seen_product;
thread_local std::array<Index, 6> seen_preference;  // Scratch, reduction schemes and alignments.

template <class Value, class Getter, class Object, class Attribute>
Index read_back(const char* getter, Object object, Attribute attribute) {
  static auto* library =
      new cuda::device::SharedLibrary("libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR), {});
  Value value = 0;
  std::size_t written = 0;
  EXPECT_EQ(library->find<Getter>(getter)(object, attribute, &value, sizeof value, &written),
            CUBLAS_STATUS_SUCCESS);
  return static_cast<Index>(value);
}

#define TURNOUT_READ(Value, getter, ...) read_back<Value, decltype(getter)>(#getter, __VA_ARGS__)

Layout read_layout(cublasLtMatrixLayout_t layout) {
  const auto size = [&](cublasLtMatrixLayoutAttribute_t attribute) {
    return TURNOUT_READ(Index, cublasLtMatrixLayoutGetAttribute, layout, attribute);
  };
  return {TURNOUT_READ(int, cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_TYPE),
          size(CUBLASLT_MATRIX_LAYOUT_ROWS), size(CUBLASLT_MATRIX_LAYOUT_COLS),
          size(CUBLASLT_MATRIX_LAYOUT_LD)};
}

cublasStatus_t mock_create(cublasLtHandle_t* handle) {
  *handle = address<cublasLtContext>(++handles_made);
  return CUBLAS_STATUS_SUCCESS;
}

// It has no algorithm for a depth of 7.
cublasStatus_t mock_heuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t a,
                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                              cublasLtMatrixLayout_t, cublasLtMatmulPreference_t preference, int,
                              cublasLtMatmulHeuristicResult_t* results, int* count) {
  const auto read = [&](cublasLtMatmulPreferenceAttributes_t attribute) {
    return TURNOUT_READ(int, cublasLtMatmulPreferenceGetAttribute, preference, attribute);
  };
  seen_preference = {TURNOUT_READ(Index, cublasLtMatmulPreferenceGetAttribute, preference,
                                  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES),
                     read(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK),
                     read(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES),
                     read(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES),
                     read(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES),
                     read(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)};
  results[0].algo.data[0] = ++questions;
  *count = read_layout(a)[1] == 7 ? 0 : 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t mock_matmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                           const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                           const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                           const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                           cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm,
                           void* scratch, std::size_t, cudaStream_t) {
  const auto read = [&](cublasLtMatmulDescAttributes_t attribute) {
    return TURNOUT_READ(int, cublasLtMatmulDescGetAttribute, operation, attribute);
  };
  seen_product = {
      handle,
      {read(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE), read(CUBLASLT_MATMUL_DESC_SCALE_TYPE),
       read(CUBLASLT_MATMUL_DESC_TRANSA), read(CUBLASLT_MATMUL_DESC_TRANSB)},
      {read_layout(a_layout), read_layout(b_layout), read_layout(c_layout), read_layout(d_layout)},
      {a, b, c, d, scratch},
      *static_cast<const float*>(alpha),
      *static_cast<const float*>(beta),
      algorithm->data[0],
      read(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET)};
  return CUBLAS_STATUS_SUCCESS;
}

TURNOUT_MOCK(cublasLtCreate, mock_create);
TURNOUT_MOCK(cublasLtMatmulAlgoGetHeuristic, mock_heuristic);
TURNOUT_MOCK(cublasLtMatmul, mock_matmul);

cuda::DenseGemm dense_product(Index n) {
  return {true,       false,      24, n,  40, DType::bf16, DType::f32, address(1),
          address(2), address(3), 48, 56, 28, 2,           1,          124};
}

std::string multiply(const cuda::DenseGemm& gemm) {
  return text_of(cuda::device::run_dense(gemm, {address(4), 1 << 20}, nullptr));
}

TEST(Dense, DescribesTheMatricesAsTheyLieAndSumsInF32) {
  cuda::DenseGemm gemm = dense_product(9);
  ASSERT_EQ(multiply(gemm), "");
  const Layout out{CUDA_R_32F, 24, 9, 28};
  EXPECT_EQ(seen_product.operation,
            (Layout{CUBLAS_COMPUTE_32F, CUDA_R_32F, CUBLAS_OP_T, CUBLAS_OP_N}));
  EXPECT_EQ(seen_product.layouts, (std::array{Layout{CUDA_R_16BF, 40, 24, 48},
                                              Layout{CUDA_R_16BF, 40, 9, 56}, out, out}));
  EXPECT_EQ(seen_product.pointers, (std::array<const void*, 5>{address(1), address(2), address(3),
                                                               address(3), address(4)}));
  EXPECT_EQ(std::pair(seen_product.alpha, seen_product.beta), std::pair(2.F, 1.F));
  EXPECT_EQ(seen_product.multiprocessors, 124);
  EXPECT_EQ(seen_preference, (std::array<Index, 6>{1 << 20, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
                                                   16, 16, 16, 16}));
  std::swap(gemm.transposes_a, gemm.transposes_b);
  ASSERT_EQ(multiply(gemm), "");
  EXPECT_EQ(seen_product.layouts, (std::array{Layout{CUDA_R_16BF, 24, 40, 48},
                                              Layout{CUDA_R_16BF, 9, 40, 56}, out, out}));
}

TEST(Dense, AsksOnceForAShapeWhereverItLiesAndForgetsInTheEnd) {
  const auto algorithm_of = [](const cuda::DenseGemm& gemm) {
    EXPECT_EQ(multiply(gemm), "");
    return seen_product.algorithm;
  };
  const std::uint64_t first = algorithm_of(dense_product(10));
  cuda::DenseGemm other = dense_product(10);
  other.c = static_cast<char*>(other.c) + 16;
  EXPECT_EQ(algorithm_of(other), first);
  other.ldc += 4;
  EXPECT_NE(algorithm_of(other), first);
  for (Index n = 100; n < 20000; ++n) multiply(dense_product(n));
  EXPECT_NE(algorithm_of(dense_product(10)), first);
}

TEST(Dense, ThreadsShareAHandleOnlyIfTheyShareADevice) {
  std::array<cublasLtHandle_t, 4> handles{};
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&, i] {
      cudaSetDevice(1 + i / 2);
      for (Index n = 1; n < 200; ++n) EXPECT_EQ(multiply(dense_product(n)), "");
      handles[i] = seen_product.handle;
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(handles[0], handles[1]);
  EXPECT_EQ(handles[2], handles[3]);
  EXPECT_NE(handles[0], handles[2]);
}

TEST(Dense, AFailureGivesTheShape) {
  cuda::DenseGemm gemm = dense_product(9);
  gemm.k = 7;
  EXPECT_EQ(multiply(gemm), "cuBLASLt, for 24 x 9 x 7: it has no algorithm");
  gemm.ldb = 60;
  EXPECT_EQ(multiply(gemm), "cuBLASLt, for 24 x 9 x 7: a matrix is misaligned");
}

}  // namespace
}  // namespace turnout::testing
