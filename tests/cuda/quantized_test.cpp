#include "backend/rig.h"
#include "core/error.h"
#include "cuda/quantized_matrix.h"

namespace ferrule::testing {
namespace {

void run_alone(Device& device, const Kernel& call) {
  const size_t bytes = device.scratch_bytes(call);
  const DeviceMemory scratch = device.allocate(bytes);
  device.run({&call, 1}, {scratch.get(), bytes});
}

// Products with rows of the identity, like a look-up, give back single weights exactly.
TEST_P(KernelTest, QuantizedWeightsDecodeAsOnTheHost) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "the CPU does not round each weight";
  for (const std::string name : {"affine3", "affine4-g32", "affine6", "affine8", "mxfp4", "mxfp8", "nvfp4", "nf4"}) {
    SCOPED_TRACE(name);
    // The largest is decoded in several tiles.
    const int64_t rows = name == "affine8" ? 4200 : 37;
    const int64_t cols = name == "affine8" ? 4096 : 192;
    const QuantizedMatrix weights(device(), parse_weight_format(name, dtype()), rows, cols);
    start_case(Layout::Dense);
    const std::vector<int32_t> picks = {36, 0, 5};
    const auto uploaded = [&](const Tensor& tensor, const auto& values) {
      device().upload(tensor, values.data());
      return tensor;
    };
    const auto identity_rows = [&](int64_t width) {
      std::vector<float> values(picks.size() * width);
      for (size_t i = 0; i < picks.size(); ++i) values[i * width + picks[i]] = 1;
      std::vector<uint32_t> stored(values.size());
      convert_floats(values.data(), DType::F32, stored.data(), dtype(), values.size());
      return uploaded(output(std::ssize(picks), width), stored);
    };
    const auto expect_weights = [&](const Kernel& call, const Tensor& out, bool transposed) {
      run_alone(device(), call);
      std::vector<uint32_t> stored(out.count());
      device().download(stored.data(), out);
      std::vector<float> actual(out.count());
      convert_floats(stored.data(), out.dtype, actual.data(), DType::F32, actual.size());
      for (int64_t i = 0; i < out.count(); ++i) {
        const int64_t pick = picks[i / out.cols];
        const int64_t other = i % out.cols;
        const float weight = weights.values[transposed ? other * cols + pick : pick * cols + other];
        ASSERT_EQ(actual[i], rounded(weight, dtype())) << "at " << pick << ", " << other;
      }
    };
    const Tensor looked_up = output(3, cols);
    const Tensor indices = uploaded(output(1, 3, DType::I32), picks);
    expect_weights(kernel::GatherRows{.indices = indices, .out = looked_up, .quantized_table = weights.matrix},
                   looked_up, false);
    for (const bool transposed : {false, true}) {
      const Tensor c = output(3, transposed ? rows : cols);
      const Tensor a = identity_rows(transposed ? cols : rows);
      expect_weights(kernel::Matmul{.a = a, .c = c, .transpose_b = transposed, .quantized_b = weights.matrix}, c,
                     transposed);
    }
  }
}

// Sizes at which a block walks several tiles of rows, a warp several steps, and the blocks of a batch split the sums.
TEST_P(KernelTest, QuantizedProductsOfLargeMatrices) {
  if (GetParam().device != "cuda" || dtype() == DType::F32)
    GTEST_SKIP() << "these are the sizes of CUDA's 16-bit kernels";
  struct Size {
    const char* format;
    int64_t tokens;
    int64_t rows;
    int64_t cols;
  };
  for (const Size size : {Size{"affine4", 2, 4300, 4416},
                          {"mxfp4", 8, 70001, 96},
                          {"affine8-g32", 1, 4300, 2208},
                          {"affine4-g128", 8, 50, 12288},
                          {"affine8", 32, 300, 1088},
                          {"mxfp4", 64, 300, 2080},
                          {"affine4-g32", 150, 300, 1056}}) {
    SCOPED_TRACE(format_text("{}, {} x {}, {} tokens", size.format, size.rows, size.cols, size.tokens));
    QuantizedMatrix weights(device(), parse_weight_format(size.format, dtype()), size.rows, size.cols);
    for (float& weight : weights.values) weight = static_cast<float>(rounded(weight, dtype()));
    start_case(Layout::Dense);
    const Tensor a = random(size.tokens, size.cols);
    const Tensor c = output(size.tokens, size.rows, DType::F32);
    const Matrix x = read(a);
    std::vector<float> singles(x.values.begin(), x.values.end());
    std::vector<uint16_t> stored(singles.size());
    convert_floats(singles.data(), DType::F32, stored.data(), dtype(), singles.size());
    device().upload(a, stored.data());
    run_alone(device(), kernel::Matmul{.a = a, .c = c, .transpose_b = true, .quantized_b = weights.matrix});
    std::vector<float> actual(c.count());
    device().download(actual.data(), c);
    for (int64_t i = 0; i < c.count(); ++i) {
      double sum = 0;
      double magnitude = 0;
      for (int64_t col = 0; col < size.cols; ++col) {
        const double term = x[i / size.rows][col] * weights.values[i % size.rows * size.cols + col];
        sum += term;
        magnitude += std::abs(term);
      }
      ASSERT_NEAR(actual[i], sum, sum_error(size.cols) * magnitude) << "at " << i;
    }
  }
}

}  // namespace
}  // namespace ferrule::testing
