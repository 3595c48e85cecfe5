#include <numeric>

#include "backend/rig.h"
#include "core/error.h"
#include "cuda/activations.h"
#include "cuda/quantized_matrix.h"

// The CUDA device runs some neighbouring calls as one kernel. Other tests check each call by itself against its
// twin, so it remains to show that a list gives the same bits.
namespace ferrule::testing {
namespace {

struct AdaptedSize {
  int64_t tokens;
  int64_t inputs;
  std::vector<int64_t> outputs;  // of each slice
  int64_t rank = 16;
  Layout layout = Layout::Dense;
};

// The fused product rounds less often than its two calls do. With sparse values of 1 and -1 nothing is rounded.
auto sparse_signs(uint64_t key, float density) {
  return [=](int64_t row, int64_t col) -> double {
    const float draw = random_uniform(random_bits(key, row), col);
    if (draw >= density) return 0;
    return draw < density / 2 ? 1 : -1;
  };
}

int64_t total_outputs(const AdaptedSize& size) { return std::reduce(size.outputs.begin(), size.outputs.end()); }

// `make` gives a contiguous tensor of some rows, columns, density and type.
template <class Make>
kernel::LoraWeights adapter_of(const AdaptedSize& size, DType dtype, const Make& make) {
  kernel::LoraWeights weights;
  int64_t first_output = 0;
  for (const int64_t outputs : size.outputs) {
    weights.slices.at(weights.slice_count) = {.first_output = first_output,
                                              .first_rank = weights.slice_count * size.rank,
                                              .scale = std::array{2.0F, 1.0F, -1.0F}.at(weights.slice_count),
                                              .b = make(outputs, size.rank, 0.125F, dtype),
                                              .db = make(outputs, size.rank, 0.5F, DType::F32)};
    ++weights.slice_count;
    first_output += outputs;
  }
  weights.a = make(weights.slice_count * size.rank, size.inputs, 0.125F, dtype);
  weights.da = make(weights.a.rows, size.inputs, 0.5F, DType::F32);
  return weights;
}

TEST_P(KernelTest, FusedProductAndAdapter) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device fuses these";
  uint64_t key = 0;
  const auto signs = [&](const Tensor& tensor, float density) {
    write(tensor, sparse_signs(++key, density));
    return tensor;
  };
  const auto contiguous = [&](int64_t rows, int64_t cols, float density, DType type) {
    return signs(output(1, rows * cols, type), density).reshaped(rows, cols);
  };
  // On 132 multiprocessors the large ones take both widths of tile, and several turns.
  const std::vector<AdaptedSize> sizes = {
      {128, 64, {64}},
      {128, 64, {128}},
      {700, 1088, {32, 32}},
      {150, 256, {48, 48}, 8},
      {131, 200, {128, 64, 72}, 8, Layout::Padded},
      {300, 576, {576, 192, 192}, 16, Layout::Padded},
      {257, 192, {320, 328}, 8},
      {1500, 128, {2048}},
      {2200, 64, {1024, 512, 512}},
      {2200, 64, {1152, 1152, 192}},
      {1500, 2048, {128}},
      {2200, 2048, {64, 64, 64}},
      {1540, 2048, {1024, 1024}, 8},
      // Higher ranks are further terms of the product at any size. These take tiles of several shapes.
      {131, 200, {128, 64, 72}, 24, Layout::Padded},
      {300, 576, {576, 192, 192}, 72, Layout::Padded},
      {300, 200, {320, 320}, 40, Layout::Padded},
      {1140, 64, {4096}, 24},
      {1600, 128, {2048, 2048}, 32},
      {1730, 4096, {64}, 24},
      {1270, 4096, {64}, 24},
      {2300, 64, {4352}, 24},
      {200, 704, {2112, 2112}, 24},
  };
  for (const AdaptedSize& size : sizes) {
    const int64_t outputs = total_outputs(size);
    SCOPED_TRACE(format_text("{} tokens, {} inputs, {} outputs", size.tokens, size.inputs, outputs));
    start_case(size.layout);
    const kernel::LoraWeights adapter = adapter_of(size, dtype(), contiguous);
    const Tensor weight = signs(output(outputs, size.inputs), 0.25F);
    const Tensor bias = size.layout == Layout::Padded ? signs(output(1, outputs), 1) : Tensor();
    const Tensor x = signs(output(size.tokens, size.inputs), 0.125F);
    const Tensor dy = signs(output(size.tokens, outputs), 0.125F);
    const Tensor low = output(size.tokens, adapter.a.rows);
    const Tensor y = output(size.tokens, outputs);
    const Tensor dx = output(size.tokens, size.inputs);
    check_as_list({kernel::Matmul{.a = x, .b = weight, .c = y, .transpose_b = true, .bias = bias},
                   kernel::Lora{adapter, x, low, y}, kernel::Matmul{.a = dy, .b = weight, .c = dx},
                   kernel::LoraBackward{adapter, x, low, dy, dx}});
    if (size.outputs.size() == 2 && size.outputs[0] == size.outputs[1]) {
      const Tensor activated = output(size.tokens, outputs);
      for (const kernel::Activation& activation : std::span(kEveryActivation).first(size.tokens > 300 ? 2 : 4)) {
        check_as_list({kernel::Matmul{.a = x, .b = weight, .c = y, .transpose_b = true, .bias = bias},
                       kernel::Lora{adapter, x, low, y},
                       kernel::Activate{y, activated.col_range(0, outputs / activation.parts()), activation}});
      }
    }
    if (size.inputs % 32 != 0) continue;
    // This format holds signs exactly. The second product decodes while the first one's gradients are postponed.
    const QuantizedMatrix codes(device(), parse_weight_format("mxfp4", dtype()), outputs, size.inputs,
                                sparse_signs(++key, 0.25F));
    const kernel::Matmul backward{.a = dy, .c = dx, .quantized_b = codes.matrix};
    check_as_list({kernel::Matmul{.a = x, .c = y, .transpose_b = true, .bias = bias, .quantized_b = codes.matrix},
                   kernel::Lora{adapter, x, low, y}, backward, kernel::LoraBackward{adapter, x, low, dy, dx}, backward,
                   kernel::LoraBackward{adapter_of(size, dtype(), contiguous), x, low, dy, dx}});
  }
}

TEST_P(KernelTest, FusedActivationAndBackwardProduct) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device fuses these";
  uint64_t key = 0;
  const auto signs = [&](int64_t rows, int64_t cols, float density, DType type = dtype()) {
    const Tensor tensor = output(1, rows * cols, type);
    write(tensor, sparse_signs(++key, density));
    return tensor.reshaped(rows, cols);
  };
  for (const AdaptedSize& size : {AdaptedSize{1550, 2048, {1088, 1088}}, AdaptedSize{3100, 1024, {512, 512}, 8}}) {
    SCOPED_TRACE(format_text("{} tokens", size.tokens));
    start_case(Layout::Dense);
    const int64_t features = size.outputs[0];
    // A gate of 0 or 32 has a sigmoid of a half or 1, so all gradients are small whole numbers.
    const Tensor gate_up = output(size.tokens, 2 * features);
    write(gate_up, [&, sign = sparse_signs(++key, 0.5F)](int64_t row, int64_t col) {
      return col < features ? 32 * std::abs(sign(row, col)) : 64 * sign(row, col);
    });
    const Tensor dout = output(size.tokens, features);
    write(dout, [sign = sparse_signs(++key, 0.125F)](int64_t row, int64_t col) { return sign(row, col) / 32; });
    const kernel::LoraWeights adapter = adapter_of(size, dtype(), signs);
    const Tensor dy = output(size.tokens, 2 * features);
    const Tensor dx = output(size.tokens, size.inputs);
    const kernel::Matmul product{.a = dy, .b = signs(dy.cols, size.inputs, 0.25F), .c = dx};
    const kernel::LoraBackward adapted{adapter, signs(size.tokens, size.inputs, 0.125F),
                                       signs(size.tokens, adapter.a.rows, 0.125F), dy, dx};
    check_as_list({kernel::ActivateBackward{gate_up, dout, dy}, product, adapted});
    // At 8, only GELU's sigmoid is 1. The clamped gate takes no gradient there, and the other input half of it.
    write(gate_up.col_range(0, features), [](int64_t, int64_t) { return 8; });
    for (const kernel::Activation& activation : {kGeGlu, {kernel::Activation::Kind::ClampedSwiGlu, 4, 0}}) {
      check_as_list({kernel::ActivateBackward{gate_up, dout, dy, activation}, product, adapted});
    }
  }
}

TEST_P(KernelTest, FusedBackwardProductsFinishTheirGradientsInTime) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device fuses these";
  uint64_t key = 0;
  const auto signs = [&](int64_t rows, int64_t cols, float density = 0.125F, DType type = dtype()) {
    const Tensor tensor = output(1, rows * cols, type);
    write(tensor, sparse_signs(++key, density));
    return tensor.reshaped(rows, cols);
  };
  // Gradients are made alongside the products of the first two sizes, and pile up with the third.
  for (const AdaptedSize& size :
       {AdaptedSize{200, 128, {1024, 1024}}, AdaptedSize{200, 128, {2048, 2048}, 24}, AdaptedSize{520, 256, {64}}}) {
    SCOPED_TRACE(format_text("{} tokens", size.tokens));
    start_case(Layout::Dense);
    std::vector<Kernel> calls;
    const Tensor dx = output(size.tokens, size.inputs);
    const auto add_layer = [&] {
      const kernel::LoraWeights adapter = adapter_of(size, dtype(), signs);
      const kernel::LoraBackward call{adapter, signs(size.tokens, size.inputs), signs(size.tokens, adapter.a.rows),
                                      signs(size.tokens, total_outputs(size)), dx};
      calls.emplace_back(kernel::Matmul{.a = call.dy, .b = signs(call.dy.cols, size.inputs), .c = dx});
      calls.emplace_back(call);
      return call;
    };
    for (int layer = 0; layer < 6; ++layer) add_layer();
    const Tensor overwritten = add_layer().x;
    calls.emplace_back(kernel::ActivateBackward{dx, random(size.tokens, size.inputs / 2), overwritten});
    const Tensor da = add_layer().weights.da;
    calls.emplace_back(kernel::Copy{da, output(da.rows, da.cols, DType::F32)});
    const Tensor db = add_layer().weights.slices[0].db;
    calls.emplace_back(kernel::Add{dx, dx, output(dx.rows, dx.cols)});
    calls.emplace_back(kernel::Add{db, db, output(db.rows, db.cols, DType::F32)});
    add_layer();
    check_as_list(calls);
  }
}

TEST_P(KernelTest, FusedDecodeStep) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device fuses these";
  for (const auto& [width, inner] : {std::pair<int64_t, int64_t>{8, 24}, {576, 1536}, {1024, 3072}}) {
    SCOPED_TRACE(format_text("width {}", width));
    start_case(Layout::Dense);
    const Tensor x = random(1, width);
    const Tensor normed = output(1, width);
    const Tensor gate_up = output(1, 2 * inner);
    const Tensor hidden = output(1, inner);
    const Tensor update = output(1, width);
    const Tensor sum = output(1, width);
    const Tensor head = output(101, width);
    const Tensor last = output(1, width);
    check_as_list({
        kernel::AddRmsNorm{.x = x, .weight = random(1, width), .eps = 1e-6F, .y = normed},
        kernel::Matmul{.a = normed, .b = random(2 * inner, width, 0.05), .c = gate_up, .transpose_b = true},
        kernel::Activate{gate_up, hidden},
        kernel::Matmul{.a = hidden, .b = random(width, inner, 0.05), .c = update, .transpose_b = true},
        // Weights that the list writes must not be read ahead of time.
        kernel::Copy{random(101, width), head},
        kernel::AddRmsNorm{.x = x,
                           .update = update,
                           .weight = random(1, width),
                           .eps = 1e-6F,
                           .sum = sum,
                           .y = last,
                           .weight_offset = 1},
        kernel::Matmul{.a = last, .b = head, .c = output(1, 101, DType::F32), .transpose_b = true},
        // Nor may a product overwrite what its norm still reads.
        kernel::AddRmsNorm{.x = sum, .weight = random(1, width), .eps = 1e-6F, .y = normed},
        kernel::Matmul{.a = normed, .b = random(width, width, 0.05), .c = sum, .transpose_b = true},
    });
  }
}

TEST_P(KernelTest, FusedActivationsOfADecodeStep) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device fuses these";
  constexpr int64_t kInner = 704;
  const QuantizedMatrix codes(device(), parse_weight_format("affine4", dtype()), 72, kInner);
  for (const kernel::Activation& activation : kEveryActivation) {
    start_case(Layout::Dense);
    const kernel::Activate call{random(1, activation.parts() * kInner), output(1, kInner), activation};
    const Tensor c = output(1, 72);
    check_as_list({call, kernel::Matmul{.a = call.out, .b = random(72, kInner), .c = c, .transpose_b = true}});
    check_as_list({call, kernel::Matmul{.a = call.out, .c = c, .transpose_b = true, .quantized_b = codes.matrix}});
  }
}

TEST_P(KernelTest, FusedNormsAroundASum) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device fuses these";
  for (const auto [tokens, width] : {std::array<int64_t, 2>{1, 5376}, {700, 72}}) {
    start_case(Layout::Dense);
    const Tensor room = random(tokens + 1, width);
    const kernel::AddNormed first{random(tokens, width),       room.row_range(0, tokens), random(1, width), 1e-6F, 1,
                                  random(1, 1, 1, DType::F32), output(tokens, width)};
    // The second call's output may reuse the first one's input.
    for (const Tensor& y : {output(tokens, width), first.update, room.row_range(1, tokens)}) {
      check_as_list({first, kernel::AddRmsNorm{.x = first.out, .weight = random(1, width), .eps = 1e-6F, .y = y}});
    }
  }
}

TEST_P(KernelTest, FusedProductsOfOneInput) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device fuses these";
  for (const auto& [tokens, width] : {std::pair<int64_t, int64_t>{1, 2048}, {1, 4104}, {5, 72}}) {
    SCOPED_TRACE(format_text("{} tokens of width {}", tokens, width));
    start_case(Layout::Dense);
    const Tensor normed = output(tokens, width);
    const auto product = [&](int64_t outputs, DType type = dtype()) {
      return kernel::Matmul{
          .a = normed, .b = random(outputs, width, 0.05), .c = output(tokens, outputs, type), .transpose_b = true};
    };
    const kernel::AddRmsNorm norm{
        random(tokens, width), random(tokens, width), random(1, width, 0.1), 1e-6F, output(tokens, width), normed, 1};
    check_as_list({norm, product(60, DType::F32), product(1), product(128), product(9), product(64)});
    // A product that uses another's output has to wait for it.
    const kernel::Matmul first = product(64);
    kernel::Matmul second = product(64);
    second.bias = first.c.row_range(0, 1);
    check_as_list({norm, first, second});
  }
}

TEST_P(KernelTest, FusedQuantizedDecodeStep) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device fuses these";
  for (const char* name : {"affine4", "affine8", "mxfp4"}) {
    for (const auto& [width, inner] : {std::pair<int64_t, int64_t>{576, 1536}, {4160, 64}, {64, 4416}}) {
      SCOPED_TRACE(format_text("{}, width {}", name, width));
      start_case(Layout::Dense);
      const QuantizedMatrix up(device(), parse_weight_format(name, dtype()), 2 * inner, width);
      const QuantizedMatrix down(device(), parse_weight_format(name, dtype()), width, inner);
      const Tensor normed = output(1, width);
      const Tensor gate_up = output(1, 2 * inner);
      const Tensor hidden = output(1, inner);
      check_as_list({
          kernel::AddRmsNorm{random(1, width), random(1, width), random(1, width, 0.1), 1e-6F, output(1, width), normed,
                             1},
          kernel::Matmul{.a = normed, .c = gate_up, .transpose_b = true, .quantized_b = up.matrix},
          kernel::Activate{gate_up, hidden},
          kernel::Matmul{.a = hidden, .c = output(1, width), .transpose_b = true, .quantized_b = down.matrix},
      });
    }
  }
}

TEST_P(KernelTest, FusedRopeAndDecode) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device fuses these";
  struct Size {
    int64_t heads;
    int64_t key_heads;
    int64_t dim;
    bool normed;
    bool in_place;
    bool quantized = false;
    int64_t unrotated = 0;
  };
  // So many key heads as 64 fill the GPU without splitting the keys.
  for (const Size size : {Size{16, 8, 128, true, true},
                          {9, 3, 64, false, true},
                          {15, 1, 48, true, false},
                          {16, 8, 128, true, true, true},
                          {16, 4, 256, true, true, false, 192},
                          {16, 2, 256, true, false, true, 192},
                          {15, 1, 256, false, true},
                          {4, 2, 96, true, true, false, 48},
                          {128, 64, 32, true, true},
                          {64, 64, 16, true, false, true}}) {
    SCOPED_TRACE(format_text("{} heads of {}", size.heads, size.dim));
    start_case(Layout::Dense);
    const int64_t q_cols = size.heads * size.dim;
    const int64_t k_cols = size.key_heads * size.dim;
    const Tensor qkv = random(3, q_cols + 2 * k_cols);
    const Tensor qk = qkv.col_range(0, q_cols + k_cols);
    const Tensor rotated = size.in_place ? qk : output(3, qk.cols);
    const int64_t cache_rows = 7 * kernel::kCacheBlockTokens;
    const Tensor cache = size.quantized
                             ? output(cache_rows, kernel::quantized_cache_cols(2 * k_cols, size.dim), DType::U8)
                             : random(cache_rows, 2 * k_cols);
    // Bytes in this range make scales of about 0.01.
    if (size.quantized) write(cache, [](int64_t row, int64_t col) { return 59 + random_bits(row, col) % 3; });
    const auto weight = [&] { return size.normed ? random(1, size.dim) : Tensor(); };
    check_as_list({kernel::NormRope{qk, random(3, size.dim - size.unrotated, 0.5, DType::F32), size.heads, weight(),
                                    weight(), 1e-6F, rotated, size.unrotated, size.unrotated > 0 ? 1.0F : 0.0F},
                   kernel::PagedAttention{.in = {.q = rotated.col_range(0, q_cols),
                                                 .k = rotated.col_range(q_cols, k_cols),
                                                 .v = qkv.col_range(qk.cols, k_cols),
                                                 .positions = integers({0, 128, 150}),
                                                 .head_dim = size.dim,
                                                 .scale = 0.1F},
                                          .cache = cache,
                                          .offsets = integers({0, 1, 1, 2, 3}),
                                          .block_table = integers({4, 0, 0, 0, 0, 0, 6, 1, 3, 0, 5, 2}, 4),
                                          .max_queries = 1,
                                          .max_context = 192,
                                          .out = output(3, q_cols)}});
  }
}

// Its float32 sums do not fit in scratch at once.
TEST_P(KernelTest, MatmulThatAddsInPieces) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device works in pieces";
  start_case(Layout::Dense);
  check(kernel::Matmul{.a = random(1030, 4),
                       .b = random(2100, 4),
                       .c = random(1030, 2100),
                       .transpose_b = true,
                       .accumulate = true,
                       .bias = random(1, 2100)});
}

}  // namespace
}  // namespace ferrule::testing
