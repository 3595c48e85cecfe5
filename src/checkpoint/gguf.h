#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/staged_output.h"

// Writing GGUF, version 3: the file format of llama.cpp and Ollama.
namespace ferrule::gguf {

// With ggml's numbers.
enum class Type : uint8_t { F32 = 0, F16 = 1, Q4_0 = 2, Q8_0 = 8, BF16 = 30 };

// Q4_0 and Q8_0 store blocks of this many values, each after its float16 scale.
constexpr int64_t kBlockValues = 32;

constexpr bool is_quantized(Type type) { return type == Type::Q4_0 || type == Type::Q8_0; }
// Of that many values, which must be whole blocks if the type is quantized.
uint64_t bytes_of(Type type, int64_t count);
// For the quantized types. The values must be finite.
void quantize(std::span<const float> values, Type type, std::byte* blocks);
void dequantize(const std::byte* blocks, Type type, std::span<float> values);

// Keys and values, in the order of the calls.
class Metadata {
 public:
  void add_count(std::string_view key, int64_t value);
  void add_number(std::string_view key, double value);
  void add_flag(std::string_view key, bool value);
  void add_text(std::string_view key, std::string_view value);
  void add_list(std::string_view key, std::span<const std::string> values);
  void add_list(std::string_view key, std::span<const int32_t> values);
  void add_list(std::string_view key, std::span<const float> values);

  uint64_t count() const { return count_; }
  const std::string& bytes() const { return bytes_; }

 private:
  void begin(std::string_view key, uint32_t kind);
  void begin_list(std::string_view key, uint32_t kind, size_t length);

  std::string bytes_;
  uint64_t count_ = 0;
};

struct TensorEntry {
  std::string name;
  std::vector<int64_t> shape;  // rows first, as in safetensors
  Type type = Type::F32;
  std::vector<float> values;  // of a small F32 tensor that goes into the file's start; such tensors come first
};

struct Layout {
  PlannedFile file;
  std::vector<uint64_t> offsets;  // of each tensor, from the start of the file
};

Layout lay_out_file(std::string name, const Metadata& metadata, std::span<const TensorEntry> tensors);

}  // namespace ferrule::gguf
