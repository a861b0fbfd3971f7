#include "backend/cuda/device/dense.h"

#include <cublasLt.h>

#include <map>
#include <mutex>

#include "backend/cuda/device/driver_api.h"
#include "backend/cuda/device/shared_library.h"

namespace turnout::cuda::device {
namespace {

struct Cublas {
  SharedLibrary library{
      "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR),
      {"nvidia/cu" + std::to_string(CUBLAS_VER_MAJOR) + "/lib", "nvidia/cublas/lib"}};

#define TURNOUT_CUBLAS_CALL(member, name) \
  decltype(name)* member = library.find<decltype(name)>(#name)
  TURNOUT_CUBLAS_CALL(version, cublasLtGetVersion);
  TURNOUT_CUBLAS_CALL(status_text, cublasLtGetStatusString);
  TURNOUT_CUBLAS_CALL(create, cublasLtCreate);
  TURNOUT_CUBLAS_CALL(create_operation, cublasLtMatmulDescCreate);
  TURNOUT_CUBLAS_CALL(set_operation, cublasLtMatmulDescSetAttribute);
  TURNOUT_CUBLAS_CALL(destroy_operation, cublasLtMatmulDescDestroy);
  TURNOUT_CUBLAS_CALL(create_layout, cublasLtMatrixLayoutCreate);
  TURNOUT_CUBLAS_CALL(destroy_layout, cublasLtMatrixLayoutDestroy);
  TURNOUT_CUBLAS_CALL(create_preference, cublasLtMatmulPreferenceCreate);
  TURNOUT_CUBLAS_CALL(set_preference, cublasLtMatmulPreferenceSetAttribute);
  TURNOUT_CUBLAS_CALL(destroy_preference, cublasLtMatmulPreferenceDestroy);
  TURNOUT_CUBLAS_CALL(heuristic, cublasLtMatmulAlgoGetHeuristic);
  TURNOUT_CUBLAS_CALL(matmul, cublasLtMatmul);
#undef TURNOUT_CUBLAS_CALL
};

const Cublas& cublas() {
  static const auto* one = new Cublas;
  return *one;
}

Failure missing_cublas() {
  const std::string& failure = cublas().library.failure();
  return failure.empty() ? nullptr : failure.c_str();
}

Failure cublas_failure(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? nullptr : cublas().status_text(status);
}

cudaDataType type_of(DType dtype) { return dtype == DType::f32 ? CUDA_R_32F : CUDA_R_16BF; }

/// A GEMM's cuBLASLt descriptors. They are only host memory, and cheap to make.
class Descriptors {
 public:
  Descriptors(const DenseGemm& p, Index scratch_bytes) {
    // This compute type never rounds f32 inputs to TF32.
    keep(lt_.create_operation(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    keep(lt_.create_preference(&preference));
    a = layout(p.input, p.transposes_a, p.m, p.k, p.lda);
    b = layout(p.input, p.transposes_b, p.k, p.n, p.ldb);
    c = layout(p.output, false, p.m, p.n, p.ldc);
    if (status != CUBLAS_STATUS_SUCCESS) return;
    set(CUBLASLT_MATMUL_DESC_TRANSA, p.transposes_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, p.transposes_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, p.multiprocessors);
    prefer<std::uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, scratch_bytes);
    // The other schemes round partial sums to the output's type. Unsplit sums are always allowed.
    prefer<std::uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                          CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    // Promise only 16 bytes, which every call has and tensor cores need. With each pointer's own
    // alignment, a tensor's address could change the algorithm, and so the bits.
    for (const auto matrix :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer<std::uint32_t>(matrix, kPackBytes);
    }
  }
  Descriptors(const Descriptors&) = delete;
  Descriptors& operator=(const Descriptors&) = delete;

  ~Descriptors() {
    for (cublasLtMatrixLayout_t each : {a, b, c}) {
      if (each != nullptr) lt_.destroy_layout(each);
    }
    if (preference != nullptr) lt_.destroy_preference(preference);
    if (operation != nullptr) lt_.destroy_operation(operation);
  }

  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;  // The first failure.
  cublasLtMatmulDesc_t operation = nullptr;
  cublasLtMatmulPreference_t preference = nullptr;
  cublasLtMatrixLayout_t a = nullptr, b = nullptr, c = nullptr;

 private:
  void keep(cublasStatus_t result) {
    if (status == CUBLAS_STATUS_SUCCESS) status = result;
  }

  // `rows` and `columns` are the operand's, and a layout's are those in memory.
  cublasLtMatrixLayout_t layout(DType dtype, bool is_transposed, Index rows, Index columns,
                                Index stride) {
    if (is_transposed) std::swap(rows, columns);
    cublasLtMatrixLayout_t created = nullptr;
    keep(lt_.create_layout(&created, type_of(dtype), rows, columns, stride));
    return created;
  }

  void set(cublasLtMatmulDescAttributes_t attribute, std::int32_t value) {
    keep(lt_.set_operation(operation, attribute, &value, sizeof value));
  }

  template <class Value>
  void prefer(cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
    keep(lt_.set_preference(preference, attribute, &value, sizeof value));
  }

  const Cublas& lt_ = cublas();
};

/// One device's handle, which threads may share, and the algorithms chosen for it.
class Chooser {
 public:
  /// Finds the chooser of this thread's device, and makes its handle on first use.
  static Failure find(Chooser*& chooser) {
    static auto* mutex = new std::mutex;
    static auto* choosers = new std::map<int, Chooser>;
    int device = 0;
    if (const Failure failure = failure_of(cudaGetDevice(&device))) return failure;
    const std::scoped_lock lock(*mutex);
    chooser = &(*choosers)[device];
    if (chooser->handle_ != nullptr) return nullptr;
    const DespiteCapture despite_capture;
    cublasLtHandle_t handle = nullptr;
    const Failure failure = cublas_failure(cublas().create(&handle));
    if (failure == nullptr) chooser->handle_ = handle;
    return failure;
  }

  cublasLtHandle_t handle() const { return handle_; }

  /// Takes the heuristic's first algorithm. Autotuning would keep runs from repeating to the bit.
  Failure choose(const DenseGemm& p, Index scratch_bytes, const Descriptors& descriptors,
                 cublasLtMatmulAlgo_t& algorithm) {
    const Key key{p.transposes_a,
                  p.transposes_b,
                  p.m,
                  p.n,
                  p.k,
                  p.lda,
                  p.ldb,
                  p.ldc,
                  size_of(p.input),
                  size_of(p.output),
                  scratch_bytes,
                  p.multiprocessors};
    const std::scoped_lock lock(mutex_);
    if (const auto found = chosen_.find(key); found != chosen_.end()) {
      algorithm = found->second;
      return nullptr;
    }
    cublasLtMatmulHeuristicResult_t best{};
    int count = 0;
    if (const Failure failure = cublas_failure(cublas().heuristic(
            handle_, descriptors.operation, descriptors.a, descriptors.b, descriptors.c,
            descriptors.c, descriptors.preference, 1, &best, &count))) {
      return failure;
    }
    if (count == 0 || best.state != CUBLAS_STATUS_SUCCESS) return "it has no algorithm";
    // Token counts vary without end, so the cache is bounded. An evicted shape gets the same
    // algorithm.
    if (chosen_.size() == kMostShapes) chosen_.clear();
    algorithm = chosen_[key] = best.algo;
    return nullptr;
  }

 private:
  using Key = std::array<Index, 12>;
  static constexpr std::size_t kMostShapes = 1 << 14;

  cublasLtHandle_t handle_ = nullptr;
  std::mutex mutex_;
  std::map<Key, cublasLtMatmulAlgo_t> chosen_;
};

Failure check_operands(const DenseGemm& p) {
  if (const Failure failure = missing_cublas()) return failure;
  Index starts = (p.lda | p.ldb) * size_of(p.input) | p.ldc * size_of(p.output);
  for (const void* data : {p.a, p.b, static_cast<const void*>(p.c)}) {
    starts |= reinterpret_cast<std::intptr_t>(data);
  }
  return starts % kPackBytes == 0 ? nullptr : "a matrix is misaligned";
}

Failure multiply(const DenseGemm& p, Scratch scratch, cudaStream_t stream) {
  if (const Failure failure = check_operands(p)) return failure;
  const Descriptors descriptors(p, scratch.bytes);
  Chooser* chooser = nullptr;
  cublasLtMatmulAlgo_t algorithm{};
  Failure failure = cublas_failure(descriptors.status);
  if (failure == nullptr) failure = Chooser::find(chooser);
  if (failure == nullptr) failure = chooser->choose(p, scratch.bytes, descriptors, algorithm);
  if (failure != nullptr) return failure;
  return cublas_failure(cublas().matmul(chooser->handle(), descriptors.operation, &p.alpha, p.a,
                                        descriptors.a, p.b, descriptors.b, &p.beta, p.c,
                                        descriptors.c, p.c, descriptors.c, &algorithm, scratch.data,
                                        scratch.bytes, stream));
}

}  // namespace

std::string cublas_description() {
  if (const Failure failure = missing_cublas()) return failure;
  const std::size_t version = cublas().version();
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100) + ", " + cublas().library.path();
}

Failure load_cublas() {
  Chooser* chooser = nullptr;
  return missing_cublas() != nullptr ? nullptr : within("cuBLASLt", Chooser::find(chooser));
}

Failure run_dense(const DenseGemm& gemm, Scratch scratch, cudaStream_t stream) {
  const Failure failure = multiply(gemm, scratch, stream);
  if (failure == nullptr) return nullptr;
  return within("cuBLASLt, for " + std::to_string(gemm.m) + " x " + std::to_string(gemm.n) + " x " +
                    std::to_string(gemm.k),
                failure);
}

}  // namespace turnout::cuda::device
