#include "backend/rig.h"
#include "core/quantize.h"

namespace ferrule::testing {
namespace {

// A random quantized matrix on a device, and its values as the host decodes them.
struct QuantizedMatrix {
  QuantizedMatrix(Device& device, const WeightFormat& format, int64_t rows, int64_t cols) : values(rows * cols) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = random_uniform(1, i) - 0.5F;
    std::vector<std::vector<std::byte>> planes;
    const WeightMatrix host = lay_out(format, rows, cols, [&](DType dtype, int64_t height, int64_t width) {
      return Tensor{planes.emplace_back(height * width * size_of(dtype)).data(), dtype, height, width, width};
    });
    encode_rows(values.data(), host);
    decode_rows(host, values.data());
    matrix = lay_out(format, rows, cols, [&](DType dtype, int64_t height, int64_t width) {
      const std::vector<std::byte>& plane = planes[memory.size()];
      const Tensor tensor{memory.emplace_back(device.allocate(plane.size())).get(), dtype, height, width, width};
      device.upload(tensor, plane.data());
      return tensor;
    });
  }

  std::vector<float> values;
  std::vector<DeviceMemory> memory;
  WeightMatrix matrix;
};

// Products with rows of the identity, like a look-up, give back single weights exactly.
TEST_P(KernelTest, QuantizedWeightsDecodeAsOnTheHost) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "the CPU does not round each weight";
  for (const std::string name : {"affine3", "affine4-g32", "affine6", "affine8", "mxfp4", "mxfp8", "nvfp4", "nf4"}) {
    SCOPED_TRACE(name);
    // The largest is decoded in two pieces.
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
      const size_t bytes = device().scratch_bytes(call);
      const DeviceMemory scratch = device().allocate(bytes);
      device().run({&call, 1}, {scratch.get(), bytes});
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

}  // namespace
}  // namespace ferrule::testing
