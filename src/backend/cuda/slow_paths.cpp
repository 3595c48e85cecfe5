#include "backend/cuda/slow_paths.h"

#include "backend/cuda/recurrent/recurrent.h"

namespace ferrule::cuda {
namespace {

// A tensor of the type in which a call multiplies.
const Tensor& operand_of(const auto& call) {
  if constexpr (requires { call.forward; }) {
    return operand_of(call.forward);
  } else if constexpr (requires { call.in; }) {
    return call.in.q;
  } else if constexpr (requires { call.q; }) {
    return call.q;
  } else if constexpr (requires { call.x; }) {
    return call.x;
  } else {
    return call.a;
  }
}

}  // namespace

std::string slow_path_of(const Kernel& call) {
  return std::visit(
      []<class Call>(const Call& one) -> std::string {
        if constexpr (requires { slow_path(one); }) {
          if (operand_of(one).dtype != DType::F32) return slow_path(one);
          // 16-bit jobs have small float32 GEMMs too, so only the other calls speak for a float32 job.
          if constexpr (!std::is_same_v<Call, kernel::Matmul>)
            return "float32 runs without tensor cores; --dtype bfloat16 uses them";
        }
        return {};
      },
      call);
}

}  // namespace ferrule::cuda
