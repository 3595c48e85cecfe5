// Headers, the shard index, and matrices in the quantization that config.json gives them.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/stored_matrix.h"
#include "core/error.h"
#include "core/quantize.h"
#include "core/random.h"
#include "fuzz/target.h"

namespace ferrule::fuzz {
namespace {

// Each plane is an allocation of its own, so that AddressSanitizer sees a step past its end.
void read_last_rows(const StoredMatrix& stored, const WeightFormat& format) {
  const int64_t rows = std::min<int64_t>(stored.rows, 3);
  Planes planes;
  stored.read(stored.rows - rows, allocate_in(planes, format, rows, stored.cols));
}

// The model's config would give the shape, which is never empty; here the file's "in_features" and the tensor do.
void read_matrix(const TensorFiles& files, const Json& config, const StoredTensor& tensor) {
  std::vector<int64_t> shape = tensor.shape;
  if (shape.empty() || shape.size() > 2 || tensor.count() == 0) return;
  if (const auto width = config.find("in_features"); width != config.end() && width->is_number_unsigned()) {
    shape.back() = static_cast<int64_t>(std::clamp<uint64_t>(width->get<uint64_t>(), 1, 1 << 30));
  }
  const StoredMatrix stored = StoredMatrix::open(files, config, tensor.name, shape, "the checkpoint");
  read_last_rows(stored, stored.format);
  read_last_rows(stored, {.dtype = DType::BF16});
  constexpr std::array kFormats = {"affine3", "affine4-g32", "affine8", "mxfp4", "mxfp8", "nvfp4", "nf4", "fp4"};
  // Scales that are powers of two reach past float16 even in the seeds, which must be read.
  const DType scales = stored.format.dtype == DType::U8 ? DType::BF16 : DType::F16;
  const WeightFormat other = parse_weight_format(kFormats[random_bits(0, tensor.offset) % kFormats.size()], scales);
  if (can_hold(other, stored.cols)) read_last_rows(stored, other);
}

void read(const std::filesystem::path& folder) {
  const TensorFiles files = TensorFiles::open_model(folder);
  for (const StoredTensor& tensor : files.tensors()) {
    require(files.find(tensor.name) == &tensor, "a listed tensor is found");
    const uint64_t bits = (tensor.file->size() - tensor.offset) * 8;
    require(tensor.offset <= tensor.file->size() && static_cast<uint64_t>(tensor.count()) <= bits / 4,
            "a tensor lies within its file");
  }
  const std::filesystem::path path = folder / "config.json";
  const Json config = std::filesystem::exists(path) ? read_json_file(path) : Json::object();
  for (const StoredTensor& tensor : files.tensors()) {
    if (tensor.name.ends_with(".weight")) read_matrix(files, config, tensor);
  }
}

std::string mlx_seed(const char* mode, int bits, int group, const char* scale_dtype) {
  const std::string biases = format_text("gate.biases {} 4 {}\n", scale_dtype, 128 / group);
  return format_text(R"(==> config.json
{{"in_features": 128,
"quantization": {{
"mode": "{}",
"head": false,
"group_size": {},
"bits": {}}}}}
==> model.safetensors tensors
norm.weight F32 128
gate.weight U32 4 {}
gate.scales {} 4 {}
{})",
                     mode, group, bits, 4 * bits, scale_dtype, 128 / group, *mode == 'a' ? biases : "");
}

constexpr const char* kHeader = R"(==> model.safetensors header
{"__metadata__":{"format":"pt"},"a.weight":{"dtype":"F32","shape":[2,2],"data_offsets":[0,16]},)"
                                R"("b.weight":{"dtype":"BF16","shape":[2],"data_offsets":[16,20]},)"
                                R"("c":{"dtype":"F4","shape":[2],"data_offsets":[20,21]},)"
                                R"("d":{"dtype":"I64","shape":[0,9],"data_offsets":[21,21]}}
0123456789abcdefghijk)";

constexpr const char* kShards = R"(==> model.safetensors.index.json
{"metadata": {"total_size": 264},
"weight_map": {
"a.weight": "one.safetensors",
"b.weight": "two.safetensors",
"c.weight": "two.safetensors"}}
==> one.safetensors tensors
a.weight F16 2 64
==> two.safetensors tensors
b.weight F32 1
c.weight BF16 1 2
)";

constexpr const char* kOverride = R"(==> config.json
{"in_features": 64,
"quantization_config": {
"up": {"bits": 8, "group_size": 32},
"down": true,
"bits": 4}}
==> model.safetensors tensors
up.weight U32 1 16
up.scales F16 1 2
up.biases F16 1 2
down.weight U32 2 8
down.scales BF16 2 1
down.biases BF16 2 1
)";

constexpr const char* kBlockFp8 = R"(==> config.json
{"quantization_config": {
"quant_method": "fp8",
"weight_block_size": [128, 128]}}
==> model.safetensors tensors
tall.weight F8_E4M3 130 3
tall.weight_scale_inv F32 2 1
wide.weight F8_E4M3 2 131
wide.weight_scale_inv BF16 1 2
)";

}  // namespace

Target safetensors_target() {
  using namespace std::string_literals;
  return {read,
          {kHeader, kShards, kOverride, kBlockFp8, "==> model.safetensors\n\2\0\0\0\0\0\0\0{}"s,
           mlx_seed("affine", 3, 32, "BF16"), mlx_seed("affine", 5, 64, "F16"), mlx_seed("affine", 6, 128, "F32"),
           mlx_seed("mxfp4", 4, 32, "U8"), mlx_seed("mxfp8", 8, 32, "U8"), mlx_seed("nvfp4", 4, 16, "U8")},
          words_in(R"(global_scale I8 I32 F64 BOOL F8_E5M2 F8_E8M0 "F6_E2M3" "C64" "U8" "gptq" "../a" "/a" "a/b" "."
                      GGUF PK version pytorch_model.bin a.gguf adapter_config.json)")};
}

}  // namespace ferrule::fuzz
