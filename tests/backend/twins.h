#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "backend/kernel.h"

// A twin computes a kernel's results plainly, in double precision, and says how far off a correct device may be.
namespace ferrule::testing {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Matrix {
  Matrix(int64_t rows, int64_t cols) : rows(rows), cols(cols), values(rows * cols) {}

  double* operator[](int64_t row) { return values.data() + row * cols; }
  const double* operator[](int64_t row) const { return values.data() + row * cols; }

  int64_t rows;
  int64_t cols;
  std::vector<double> values;
};

// What a call leaves in one tensor. A device may miss each value by its slack, and then round to the tensor's type.
struct Outcome {
  Outcome(const char* name, const Tensor& tensor)
      : name(name), tensor(tensor), value(tensor.rows, tensor.cols), slack(tensor.rows, tensor.cols) {}

  void set(int64_t row, int64_t col, double exact, double allowed = 0) {
    value[row][col] = exact;
    slack[row][col] = allowed;
  }

  const char* name;
  Tensor tensor;
  Matrix value;
  Matrix slack;
};

// For a tensor that a call may fill with anything. Outcomes for parts of it must come first.
inline Outcome anything_in(const Tensor& tensor) {
  Outcome outcome("unspecified", tensor.col_range(0, 0));
  outcome.tensor = tensor;
  return outcome;
}

using Outcomes = std::vector<Outcome>;
// Gives a tensor's values from before the call.
using Reader = std::function<Matrix(const Tensor&)>;

// One row of a uint8 tensor, from `first` on, as a struct or number.
template <class T>
T record_at(const Matrix& bytes, int64_t row, int64_t first = 0) {
  std::array<uint8_t, sizeof(T)> record{};
  std::transform(bytes[row] + first, bytes[row] + first + record.size(), record.begin(),
                 [](double byte) { return static_cast<uint8_t>(byte); });
  return std::bit_cast<T>(record);
}

// The largest relative error of rounding to the type.
constexpr double roundoff(DType dtype) {
  if (dtype == DType::BF16) return 0x1p-8;
  return dtype == DType::F16 ? 0x1p-11 : 0x1p-24;
}

// The largest absolute error near zero: float16 rounds to its subnormals, and the others may flush theirs.
constexpr double underflow(DType dtype) { return dtype == DType::F16 ? 0x1p-25 : 0x1p-126; }

inline double rounded(double value, DType dtype) {
  auto single = static_cast<float>(value);
  uint32_t stored = 0;
  convert_floats(&single, DType::F32, &stored, dtype, 1);
  convert_floats(&stored, dtype, &single, DType::F32, 1);
  return single;
}

// The relative error of a short float32 formula: up to eight operations, or library functions good to a few units.
constexpr double kFormulaError = 16 * roundoff(DType::F32);

// The error of a float32 sum in any order, relative to the sum of its terms' magnitudes. The roundings add up as a
// random walk, and each is doubled since tensor cores truncate.
inline double sum_error(int64_t terms) {
  return (8 + 2 * std::sqrt(static_cast<double>(terms))) * roundoff(DType::F32);
}

// Independent roundings add up as a random walk. This many times the root of their bounds' squares is seven of its
// standard deviations, and for up to 16 terms the worst case.
constexpr double kWalkFactor = 4;

// The relative error of exp(x) in float32, where x is itself rounded and may be rescaled to base 2.
inline double exp_error(double x) { return kFormulaError + 4 * std::abs(x) * roundoff(DType::F32); }

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// The derivative of silu(x) = x * sigmoid(x), a bound on it, and its slack. 1 - sigmoid cancels, so that is absolute.
inline double silu_slope(double x) { return sigmoid(x) * (1 + x * (1 - sigmoid(x))); }
constexpr double kSteepestSilu = 1.1;
inline double silu_slope_slack(double x) { return exp_error(x) * sigmoid(x) * (1 + std::abs(x)); }

// A float32 row that a call adds so many terms to, as it is before them.
inline Outcome added_to(const char* name, const Tensor& total, int64_t terms, const Reader& read) {
  Outcome outcome(name, total);
  outcome.value = read(total);
  for (int64_t i = 0; i < total.cols; ++i) outcome.slack[0][i] = sum_error(terms) * std::abs(outcome.value[0][i]);
  return outcome;
}

struct LogSumExp {
  LogSumExp(const double* logits, int64_t size) {
    const double largest = *std::max_element(logits, logits + size);
    double sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += std::exp(logits[i] - largest);
    value = largest + std::log(sum);
    slack = sum_error(size) + exp_error(value) + exp_error(largest);
  }

  double value;  // NaN if a logit is NaN or +infinity
  double slack;
};

Outcomes twin(const kernel::Matmul& call, const Reader& read);
Outcomes twin(const kernel::Lora& call, const Reader& read);
Outcomes twin(const kernel::LoraBackward& call, const Reader& read);
Outcomes twin(const kernel::Zero& call, const Reader& read);
Outcomes twin(const kernel::Copy& call, const Reader& read);
Outcomes twin(const kernel::PackColumns& call, const Reader& read);
Outcomes twin(const kernel::Add& call, const Reader& read);
Outcomes twin(const kernel::Dropout& call, const Reader& read);
Outcomes twin(const kernel::Activate& call, const Reader& read);
Outcomes twin(const kernel::ActivateBackward& call, const Reader& read);
Outcomes twin(const kernel::GatherRows& call, const Reader& read);
Outcomes twin(const kernel::ScatterAddRows& call, const Reader& read);
Outcomes twin(const kernel::SumRows& call, const Reader& read);
Outcomes twin(const kernel::MoveRows& call, const Reader& read);
Outcomes twin(const kernel::AddRmsNorm& call, const Reader& read);
Outcomes twin(const kernel::AddRmsNormBackward& call, const Reader& read);
Outcomes twin(const kernel::AddNormed& call, const Reader& read);
Outcomes twin(const kernel::GatedRmsNorm& call, const Reader& read);
Outcomes twin(const kernel::GatedRmsNormBackward& call, const Reader& read);
Outcomes twin(const kernel::RopeTable& call, const Reader& read);
Outcomes twin(const kernel::NormRope& call, const Reader& read);
Outcomes twin(const kernel::NormRopeBackward& call, const Reader& read);
Outcomes twin(const kernel::Attention& call, const Reader& read);
Outcomes twin(const kernel::AttentionBackward& call, const Reader& read);
Outcomes twin(const kernel::PagedAttention& call, const Reader& read);
Outcomes twin(const kernel::CausalConv& call, const Reader& read);
Outcomes twin(const kernel::CausalConvBackward& call, const Reader& read);
Outcomes twin(const kernel::GatedDelta& call, const Reader& read);
Outcomes twin(const kernel::GatedDeltaBackward& call, const Reader& read);
Outcomes twin(const kernel::SelectiveScan& call, const Reader& read);
Outcomes twin(const kernel::SelectiveScanBackward& call, const Reader& read);
Outcomes twin(const kernel::GatedGroupNorm& call, const Reader& read);
Outcomes twin(const kernel::GatedGroupNormBackward& call, const Reader& read);
Outcomes twin(const kernel::RotateHeads& call, const Reader& read);
Outcomes twin(const kernel::LayerNorm& call, const Reader& read);
Outcomes twin(const kernel::HeadMatmul& call, const Reader& read);
Outcomes twin(const kernel::StoreKeyRows& call, const Reader& read);
Outcomes twin(const kernel::ChooseKeys& call, const Reader& read);
Outcomes twin(const kernel::LatentAttention& call, const Reader& read);
Outcomes twin(const kernel::LatentAttentionBackward& call, const Reader& read);
Outcomes twin(const kernel::Route& call, const Reader& read);
Outcomes twin(const kernel::RouteBackward& call, const Reader& read);
Outcomes twin(const kernel::SortChoices& call, const Reader& read);
Outcomes twin(const kernel::GroupedMatmul& call, const Reader& read);
Outcomes twin(const kernel::GroupedOuterProduct& call, const Reader& read);
Outcomes twin(const kernel::CombineChoices& call, const Reader& read);
Outcomes twin(const kernel::CombineChoicesBackward& call, const Reader& read);
Outcomes twin(const kernel::Map& call, const Reader& read);
Outcomes twin(const kernel::SumColumns& call, const Reader& read);
Outcomes twin(const kernel::Softmax& call, const Reader& read);
Outcomes twin(const kernel::MarkColumns& call, const Reader& read);
Outcomes twin(const kernel::NumberUnits& call, const Reader& read);
Outcomes twin(const kernel::DistilledScores& call, const Reader& read);
Outcomes twin(const kernel::TokenLogProbs& call, const Reader& read);
Outcomes twin(const kernel::SampleTokens& call, const Reader& read);
Outcomes twin(const kernel::SumSquares& call, const Reader& read);
Outcomes twin(const kernel::AdamW& call, const Reader& read);

// For calls with a quantized matrix.
Outcomes quantized_twin(const kernel::Matmul& call, const Reader& read);
Outcomes quantized_twin(const kernel::GatherRows& call, const Reader& read);

}  // namespace ferrule::testing
