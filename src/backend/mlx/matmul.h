#pragma once

#include <optional>

#include "backend/kernels/matmul.h"
#include "backend/mlx/lazy_memory.h"

namespace ferrule::mlx {

// A product whose a is not transposed, and whose rows the caller reads.
void multiply(const kernel::Matmul& call, LazyMemory& memory, const std::function<array(Piece)>& rows_of_a);

// c = alpha * product + bias, added to c if `accumulate`.
void write_product(LazyMemory& memory, const Tensor& c, const array& product, float alpha,
                   const std::optional<array>& bias, bool accumulate);

// The arrays that a product and write_product() create for each element of c.
constexpr size_t product_bytes(bool only_rounds) { return only_rounds ? 6 : 6 * sizeof(float); }

}  // namespace ferrule::mlx
