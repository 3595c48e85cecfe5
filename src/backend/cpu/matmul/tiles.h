#pragma once

#include "backend/cpu/matmul/lookahead.h"
#include "backend/cpu/team.h"
#include "backend/kernels/matmul.h"

// One thread's matrix products on pieces that fit its caches. Matmul, LoRA and attention are all made of these.
//
// Operands are read as 32-bit words along the depth. A word is two neighbouring bfloat16 values where the processor
// multiplies such pairs, and otherwise one value widened to float32.
namespace ferrule::cpu {

// Whether operands of this type are read as pairs.
bool multiplies_pairs(DType dtype);

constexpr int64_t words_in(int64_t depth, bool pairs) { return pairs ? ceil_div<int64_t>(depth, 2) : depth; }

// Multiples of every instruction set's vector and panel, so that buffers can be sized without knowing which runs.
constexpr int64_t kVectorStep = 16;
constexpr int64_t kPanelStep = 64;

constexpr int64_t padded(int64_t cols) { return round_up(cols, kVectorStep); }

// A left operand. Steps are in bytes.
struct Lines {
  const std::byte* data;
  int64_t row_step;
  int64_t word_step;

  Lines from(int64_t row, int64_t word) const {
    return {data + row * row_step + word * word_step, row_step, word_step};
  }
};

// A right operand, cut into panels as wide as the registers allow, each stored word after word.
struct Panels {
  float* data;  // room for padded(cols) * words
  int64_t cols;
  int64_t words;
  bool pairs;
  int64_t first_word = 0;

  // `col` is a multiple of kPanelStep.
  Panels from_col(int64_t col) const { return {data + col * words, cols - col, words, pairs, first_word}; }
  Panels from_word(int64_t word) const { return {data, cols, words, pairs, first_word + word}; }
};

// Copies each row of `source` to a row of `words`, with zeros up to the end of its last vector.
void copy_words(const Tensor& source, bool pairs, const Tensor& words);

// Gives `source` [rows, depth] in place if it can, and otherwise copied to room for rows * padded(depth) words.
Lines lines_of(const Tensor& source, bool pairs, float* room);
// The same for the transpose of `source` [depth, rows], with room for depth * padded(rows) words.
Lines lines_of_transposed(const Tensor& source, bool pairs, float* room);

// `source` is [depth, cols].
void pack(const Tensor& source, const Panels& panels);
// `source` is [cols, depth].
void pack_transposed(const Tensor& source, const Panels& panels);

// sums = left right over `words`, or += that. sums is float32, and its rows have room for padded(cols).
void multiply(const Lines& left, const Panels& right, int64_t words, const Tensor& sums, bool accumulate,
              Lookahead ahead = {});

// c = alpha * sums + bias, added to c if `accumulate`.
struct Finish {
  float alpha = 1;
  bool accumulate = false;
  Tensor bias;
};
void finish(const Tensor& sums, const Tensor& c, const Finish& how = {});

// What a call asks for in some of c's columns.
inline Finish finish_of(const kernel::Matmul& call, int64_t first, int64_t count) {
  return {call.alpha, call.accumulate, call.bias ? call.bias.col_range(first, count) : Tensor()};
}

}  // namespace ferrule::cpu
