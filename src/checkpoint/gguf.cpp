#include "checkpoint/gguf.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "core/tensor.h"

namespace ferrule::gguf {
namespace {

constexpr uint64_t kAlignment = 32;
constexpr int kHalf = kBlockValues / 2;
constexpr size_t kScaleBytes = 2;

enum Kind : uint32_t { kUint32 = 4, kInt32 = 5, kFloat32 = 6, kBool = 7, kString = 8, kArray = 9 };

template <class Value>
void append(std::string& bytes, Value value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

void append_text(std::string& bytes, std::string_view text) {
  append(bytes, uint64_t{text.size()});
  bytes += text;
}

using Block = std::array<float, kBlockValues>;

float peak_of(const Block& block) {
  int32_t bits = 0;
  for (const float value : block) bits = std::max(bits, std::bit_cast<int32_t>(value) & INT32_MAX);
  return std::bit_cast<float>(bits);
}

// A scale so small that its inverse could overflow is zero in float16 anyway.
float inverse_of(float scale) { return std::abs(scale) < 1e-30F ? 0 : 1 / scale; }

// Both round as ggml does, and return the scale.
float quantize_q8(const Block& block, std::byte* target) {
  const float scale = peak_of(block) / 127;
  const float inverse = inverse_of(scale);
  std::array<int8_t, kBlockValues> codes{};
  for (int i = 0; i < kBlockValues; ++i) {
    const float steps = block[i] * inverse;
    codes[i] = static_cast<int8_t>(static_cast<int32_t>(steps + std::copysign(0x1.fffffep-2F, steps)));
  }
  std::memcpy(target, codes.data(), codes.size());
  return scale;
}

// The value farthest from zero gets the code that stands for -8. A byte holds values i and i + 16.
float quantize_q4(const Block& block, std::byte* target) {
  const float peak = peak_of(block);
  const float scale = *std::ranges::find(block, peak, [](float value) { return std::abs(value); }) / -8;
  const float inverse = inverse_of(scale);
  const auto code = [&](int i) { return std::min(15, static_cast<int32_t>(block[i] * inverse + 8.5F)); };
  std::array<uint8_t, kHalf> codes{};
  for (int i = 0; i < kHalf; ++i) codes[i] = static_cast<uint8_t>(code(i) | code(i + kHalf) << 4);
  std::memcpy(target, codes.data(), codes.size());
  return scale;
}

}  // namespace

uint64_t bytes_of(Type type, int64_t count) {
  const auto values = static_cast<uint64_t>(count);
  if (is_quantized(type)) return values / kBlockValues * (kScaleBytes + (type == Type::Q8_0 ? kBlockValues : kHalf));
  return values * (type == Type::F32 ? 4 : 2);
}

void quantize(std::span<const float> values, Type type, std::byte* blocks) {
  Block block{};
  for (size_t first = 0; first < values.size(); first += kBlockValues, blocks += bytes_of(type, kBlockValues)) {
    std::ranges::copy(values.subspan(first, kBlockValues), block.begin());
    const float scale = (type == Type::Q8_0 ? quantize_q8 : quantize_q4)(block, blocks + kScaleBytes);
    convert_floats(&scale, DType::F32, blocks, DType::F16, 1);
  }
}

void dequantize(const std::byte* blocks, Type type, std::span<float> values) {
  for (size_t first = 0; first < values.size(); first += kBlockValues, blocks += bytes_of(type, kBlockValues)) {
    float scale = 0;
    convert_floats(blocks, DType::F16, &scale, DType::F32, 1);
    const std::byte* codes = blocks + kScaleBytes;
    for (int i = 0; i < kBlockValues; ++i) {
      const int steps = type == Type::Q8_0 ? std::to_integer<int8_t>(codes[i])
                                           : (std::to_integer<int>(codes[i % kHalf]) >> (i / kHalf * 4) & 15) - 8;
      values[first + i] = static_cast<float>(steps) * scale;
    }
  }
}

void Metadata::begin(std::string_view key, uint32_t kind) {
  append_text(bytes_, key);
  append(bytes_, kind);
  ++count_;
}

void Metadata::begin_list(std::string_view key, uint32_t kind, size_t length) {
  begin(key, kArray);
  append(bytes_, kind);
  append(bytes_, uint64_t{length});
}

void Metadata::add_count(std::string_view key, int64_t value) {
  if (!std::in_range<uint32_t>(value)) throw InputError("GGUF cannot hold {} as {}", value, key);
  begin(key, kUint32);
  append(bytes_, static_cast<uint32_t>(value));
}

void Metadata::add_number(std::string_view key, double value) {
  begin(key, kFloat32);
  append(bytes_, static_cast<float>(value));
}

void Metadata::add_flag(std::string_view key, bool value) {
  begin(key, kBool);
  append(bytes_, static_cast<uint8_t>(value));
}

void Metadata::add_text(std::string_view key, std::string_view value) {
  begin(key, kString);
  append_text(bytes_, value);
}

void Metadata::add_list(std::string_view key, std::span<const std::string> values) {
  begin_list(key, kString, values.size());
  for (const std::string& value : values) append_text(bytes_, value);
}

void Metadata::add_list(std::string_view key, std::span<const int32_t> values) {
  begin_list(key, kInt32, values.size());
  for (const int32_t value : values) append(bytes_, value);
}

void Metadata::add_list(std::string_view key, std::span<const float> values) {
  begin_list(key, kFloat32, values.size());
  for (const float value : values) append(bytes_, value);
}

Layout lay_out_file(std::string name, const Metadata& metadata, std::span<const TensorEntry> tensors) {
  Layout layout{.file = {.name = std::move(name), .start = "GGUF"}};
  std::string& start = layout.file.start;
  append(start, uint32_t{3});
  append(start, uint64_t{tensors.size()});
  append(start, metadata.count());
  start += metadata.bytes();

  uint64_t end = 0;
  for (const TensorEntry& tensor : tensors) {
    append_text(start, tensor.name);
    append(start, static_cast<uint32_t>(tensor.shape.size()));
    int64_t count = 1;
    for (const int64_t size : std::views::reverse(tensor.shape)) {
      append(start, size);
      count *= size;
    }
    append(start, static_cast<uint32_t>(tensor.type));
    append(start, end);
    layout.offsets.push_back(end);
    end += round_up(bytes_of(tensor.type, count), kAlignment);
    if (end > uint64_t{1} << 62) throw InputError("the model is too large for any file");
  }
  const auto data_start = round_up<uint64_t>(start.size(), kAlignment);
  layout.file.size = data_start + end;
  for (size_t i = 0; i < tensors.size(); ++i) {
    layout.offsets[i] += data_start;
    if (!tensors[i].values.empty()) start.resize(layout.offsets[i]);
    for (const float value : tensors[i].values) append(start, value);
  }
  return layout;
}

}  // namespace ferrule::gguf
