#pragma once

#include <functional>
#include <vector>

#include "backend/device.h"
#include "core/quantize.h"
#include "core/random.h"

namespace ferrule::testing {

// A quantized matrix on a device, random unless `value` is given, and its values as the host decodes them.
struct QuantizedMatrix {
  QuantizedMatrix(Device& device, const WeightFormat& format, int64_t rows, int64_t cols,
                  const std::function<double(int64_t row, int64_t col)>& value = {})
      : values(rows * cols) {
    for (int64_t i = 0; i < rows * cols; ++i) {
      values[i] = value ? static_cast<float>(value(i / cols, i % cols)) : random_uniform(1, i) - 0.5F;
    }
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

}  // namespace ferrule::testing
