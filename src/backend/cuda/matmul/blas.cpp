#include "backend/cuda/matmul/blas.h"

#include <algorithm>
#include <bit>

#include "core/error.h"

// cuBLAS is column-major, where a row-major matrix is its transpose. So it computes c' = op(b)' op(a)', and
// its A is our b.
namespace ferrule::cuda {
namespace {

void check_blas(cublasStatus_t status, const char* doing) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw Error("cuBLASLt failed while {}: {}", doing, cublasLtGetStatusString(status));
  }
}

cudaDataType type_of(const Tensor& tensor) {
  if (tensor.dtype == DType::BF16) return CUDA_R_16BF;
  return tensor.dtype == DType::F16 ? CUDA_R_16F : CUDA_R_32F;
}

int64_t stride_of(const Tensor& tensor) { return tensor.rows == 1 ? tensor.cols : tensor.stride; }

// Of every row, in bytes. No kernel asks for more than 16.
uint32_t alignment_of(const Tensor& tensor) {
  const auto row_bytes = static_cast<uintptr_t>(stride_of(tensor)) * size_of(tensor.dtype);
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data) | row_bytes | 16U);
}

cublasLtMatrixLayout_t make_layout(const Tensor& tensor) {
  cublasLtMatrixLayout_t layout = nullptr;
  check_blas(cublasLtMatrixLayoutCreate(&layout, type_of(tensor), tensor.cols, tensor.rows, stride_of(tensor)),
             "describing a matrix");
  return layout;
}

template <class Value>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, Value value) {
  check_blas(cublasLtMatmulDescSetAttribute(operation, attribute, static_cast<const void*>(&value), sizeof(value)),
             "describing a product");
}

template <class Value>
void set(cublasLtMatmulPreference_t wishes, cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
  check_blas(cublasLtMatmulPreferenceSetAttribute(wishes, attribute, &value, sizeof(value)), "describing a product");
}

}  // namespace

Blas::Blas() {
  cublasLtHandle_t handle = nullptr;
  check_blas(cublasLtCreate(&handle), "starting");
  handle_.reset(handle);
}

Blas::Plan Blas::make_plan(const kernel::Matmul& call) const {
  Plan plan{.a = Layout(make_layout(call.a)), .b = Layout(make_layout(call.b)), .c = Layout(make_layout(call.c))};
  // Pedantic arithmetic rules out TF32, whatever the environment asks for.
  const cublasComputeType_t arithmetic = is_half(call.a.dtype) ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_32F_PEDANTIC;
  cublasLtMatmulDesc_t operation = nullptr;
  check_blas(cublasLtMatmulDescCreate(&operation, arithmetic, CUDA_R_32F), "describing a product");
  plan.operation.reset(operation);
  set(operation, CUBLASLT_MATMUL_DESC_TRANSA, call.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(operation, CUBLASLT_MATMUL_DESC_TRANSB, call.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (call.bias) {
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, call.bias.data);
  }

  cublasLtMatmulPreference_t wishes = nullptr;
  check_blas(cublasLtMatmulPreferenceCreate(&wishes), "describing a product");
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(wishes);
  set(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  // Partial sums stay in float32.
  set(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(call.b));
  set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(call.a));
  set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(call.c));
  set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(call.c));

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  check_blas(cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation, plan.b.get(), plan.a.get(), plan.c.get(),
                                            plan.c.get(), wishes, 1, &best, &found),
             "choosing a kernel");
  if (found == 0) {
    throw Error("cuBLASLt has no kernel for the product of [{}, {}] and [{}, {}] in {}", call.a.rows, call.a.cols,
                call.b.rows, call.b.cols, name_of(call.a.dtype));
  }
  plan.algorithm = best.algo;
  return plan;
}

void Blas::multiply(const kernel::Matmul& call, std::byte* workspace, cudaStream_t stream) {
  const Key key = {call.a.rows,          call.a.cols,          call.c.cols,
                   stride_of(call.a),    stride_of(call.b),    stride_of(call.c),
                   alignment_of(call.a), alignment_of(call.b), alignment_of(call.c),
                   type_of(call.a),      type_of(call.c),      call.transpose_a,
                   call.transpose_b,     call.accumulate,      static_cast<bool>(call.bias)};
  auto place = plans_.find(key);
  if (place == plans_.end()) {
    if (plans_.size() == kMaxPlans) plans_.clear();
    place = plans_.emplace(key, make_plan(call)).first;
  }
  const Plan& plan = place->second;
  if (call.bias) set(plan.operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, call.bias.data);
  const float beta = call.accumulate ? 1 : 0;
  check_blas(cublasLtMatmul(handle_.get(), plan.operation.get(), &call.alpha, call.b.data, plan.b.get(), call.a.data,
                            plan.a.get(), &beta, call.c.data, plan.c.get(), call.c.data, plan.c.get(), &plan.algorithm,
                            workspace, kWorkspaceBytes, stream),
             "launching a product");
}

}  // namespace ferrule::cuda
