#pragma once

#include <cmath>

#include "backend/cpu/matmul/tiles.h"

// The small matrices that the chunked forms of Gated DeltaNet and of Mamba-2 are made of.
namespace ferrule::cpu {

// Smaller decays count as zero. Their products would be subnormal, which is very slow on some processors.
constexpr float kLeastDecay = 0x1p-60F;

inline float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

float element_of(const Tensor& tensor, int64_t row, int64_t col);

// Float32, with whole panels in each row, so that loops need no special case for a row's end.
inline Tensor take_matrix(Carver& carver, int64_t rows, int64_t cols) {
  return carver.take(DType::F32, rows, round_up(cols, kPanelStep)).col_range(0, cols);
}

// The same memory as a GEMM's operand: bfloat16 if the processor multiplies pairs of the call's type.
inline Tensor as_operand(Tensor matrix, bool pairs) {
  if (pairs) matrix.dtype = DType::BF16;
  return matrix;
}

struct Transposed {
  Tensor matrix;
};

// GEMMs of operands with at most `size` rows and columns, into float32 sums.
class SmallGemm {
 public:
  SmallGemm(Carver& carver, int64_t size)
      : lines_(carver.take<float>(padded(size) * padded(size))),
        panels_(carver.take<float>(padded(size) * padded(size))) {}

  template <class Left, class Right>
  void operator()(const Left& left, const Right& right, const Tensor& sums, bool accumulate = false,
                  const Lookahead& ahead = {}) const {
    const Panels panels = packed(right);
    multiply(lines(left, panels.pairs), panels, panels.words, sums, accumulate, ahead);
  }

 private:
  Panels panels_for(int64_t depth, int64_t cols, DType dtype) const {
    return {panels_, cols, words_in(depth, dtype == DType::BF16), dtype == DType::BF16};
  }
  Panels packed(const Tensor& right) const {
    const Panels panels = panels_for(right.rows, right.cols, right.dtype);
    pack(right, panels);
    return panels;
  }
  Panels packed(const Transposed& right) const {
    const Panels panels = panels_for(right.matrix.cols, right.matrix.rows, right.matrix.dtype);
    pack_transposed(right.matrix, panels);
    return panels;
  }
  Lines lines(const Tensor& left, bool pairs) const { return lines_of(left, pairs, lines_); }
  Lines lines(const Transposed& left, bool pairs) const { return lines_of_transposed(left.matrix, pairs, lines_); }

  float* lines_;
  float* panels_;
};

inline void clear(const Tensor& matrix) { std::fill_n(matrix.as<float>(), matrix.rows * matrix.stride, 0.0F); }

// Between a float32 matrix and a state whose rows have no gaps. A null source stands for zeros.
void read_state(const float* source, const Tensor& matrix);
void write_state(const Tensor& matrix, float* target);

// target[i] = factors[i] * source[i] for each row, in any float types. Null factors stand for ones.
void scale_rows(const Tensor& source, const float* factors, const Tensor& target);

// Copies a float32 matrix to an operand, and then multiplies it by `factor`.
void snapshot_and_scale(const Tensor& matrix, const Tensor& snapshot, float factor);

// out[i] = base[i] + factors[i] * reads[i]. Only `reads` must be float32.
void add_reads(const Tensor& base, const float* factors, const Tensor& reads, const Tensor& out);

// dots[i] = a[i] . b[i], and total[i] += b[i] if there is a total.
void dot_rows(const Tensor& a, const Tensor& b, float* dots, const Tensor& total = {});
float dot_matrices(const Tensor& a, const Tensor& b);

// Writes a value to each row of one column, in the tensor's type.
void store_column(const float* values, const Tensor& column);

}  // namespace ferrule::cpu
