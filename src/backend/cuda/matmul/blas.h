#pragma once

#include <cublasLt.h>

#include <array>
#include <map>

#include "backend/cuda/context.h"
#include "backend/cuda/handles.h"

namespace ferrule::cuda {

// Matrix products by cuBLASLt.
class Blas {
 public:
  // What cuBLAS recommends for Hopper.
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;

  Blas();

  // A bias must have c's type, and all tensors must then be packed.
  void multiply(const kernel::Matmul& call, std::byte* workspace, cudaStream_t stream);

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
  struct Plan {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    Layout a;
    Layout b;
    Layout c;
    cublasLtMatmulAlgo_t algorithm{};
  };
  // Everything about a call that its plan depends on.
  using Key = std::array<int64_t, 15>;
  static constexpr size_t kMaxPlans = 4096;

  Plan make_plan(const kernel::Matmul& call) const;

  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::map<Key, Plan> plans_;
};

}  // namespace ferrule::cuda
