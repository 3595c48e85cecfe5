// Seeded random lists of calls on views that overlap in every way. All their arithmetic is exact or rounds once, so the
// MLX device must leave the very values that the CPU device does.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "backend/mlx/overlap.h"
#include "core/error.h"
#include "mlx/open_mlx.h"

namespace ferrule::testing {
namespace {

constexpr int64_t kElements = 384;
constexpr int64_t kWidest = 12;
constexpr int64_t kMostRows = 6;
constexpr size_t kScratchBytes = size_t{2} << 20;

// A device's memory for one list. It has an arena for float32, and one for bfloat16.
struct Arenas {
  explicit Arenas(Device& device) : memory(device.allocate(8192)) {}

  Tensor take(size_t offset, DType type, int64_t cols) const { return {memory.get() + offset, type, 1, cols, cols}; }
  Tensor values(DType type) const { return take(type == DType::F32 ? 0 : 2048, type, kElements); }
  // Its square corners are permutation matrices.
  Tensor identity(DType type) const {
    return take(type == DType::F32 ? 4096 : 5120, type, kWidest * kWidest).reshaped(kWidest, kWidest);
  }
  Tensor counting() const { return take(6144, DType::I32, kMostRows); }
  Tensor falling() const { return take(6400, DType::I32, kMostRows); }

  DeviceMemory memory;
};

class RandomList {
 public:
  RandomList(Device& device, uint64_t seed) : device_(device), arenas_(device), seed_(seed) {
    for (const DType type : {DType::F32, DType::BF16}) {
      upload_random(arenas_.values(type));
      std::vector<float> identity(kWidest * kWidest);
      for (int64_t i = 0; i < kWidest; ++i) identity[i * (kWidest + 1)] = 1;
      upload(arenas_.identity(type), identity);
    }
    std::vector<int32_t> indices(kMostRows);
    std::iota(indices.begin(), indices.end(), 0);
    device_.upload(arenas_.counting(), indices.data());
    std::ranges::reverse(indices);
    device_.upload(arenas_.falling(), indices.data());
  }

  // All that the host sees on the way, and the arenas at the end.
  std::vector<float> play() {
    for (int64_t step = 20 + below(80); step > 0; --step) {
      const int64_t action = below(40);
      if (action < 3) flush();
      if (action == 0) upload_random(view(1, 1 + below(kWidest), any_type()));
      if (action == 1) download(view(1, 1 + below(kWidest), any_type()));
      add_call();
    }
    flush();
    for (const DType type : {DType::F32, DType::BF16}) download(arenas_.values(type));
    return seen_;
  }

 private:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_bits(seed_, draws_++) % limit); }
  DType any_type() { return below(4) == 0 ? DType::BF16 : DType::F32; }

  // Most views lie on a few grids, as a model's do, so that they often nest, tile and repeat. The others lie anywhere.
  Tensor view(int64_t rows, int64_t cols, DType type) {
    const bool on_grid = below(8) > 0;
    const int64_t stride = below(3) == 0 ? cols : on_grid ? kWidest : cols + below(5);
    const int64_t last = kElements - ((rows - 1) * stride + cols);
    const int64_t first = on_grid ? below(16) * 2 * kWidest + 4 * below(3) : below(kElements);
    return {arenas_.values(type).address(0, first % (last + 1)), type, rows, cols, stride};
  }

  Tensor apart_from(std::initializer_list<Tensor> others, int64_t rows, int64_t cols, DType type) {
    for (;;) {
      const Tensor candidate = view(rows, cols, type);
      const auto overlaps = [&](const Tensor& other) { return mlx::span_of(other).overlaps(mlx::span_of(candidate)); };
      if (std::ranges::none_of(others, overlaps)) return candidate;
    }
  }

  static Tensor as_bytes(const Tensor& tensor) {
    const auto size = static_cast<int64_t>(size_of(tensor.dtype));
    return {tensor.data, DType::U8, tensor.rows, tensor.cols * size, tensor.stride * size};
  }

  void add_call() {
    const DType type = any_type();
    const int64_t rows = below(2) == 0 ? 2 * (1 + below(3)) : 1 + below(kMostRows);
    const int64_t cols = below(4) > 0 ? 4 * (1 + below(3)) : 1 + below(kWidest);
    const Tensor out = view(rows, cols, type);
    const Tensor x = apart_from({out}, rows, cols, type);
    const Tensor counting = arenas_.counting().col_range(0, rows);
    const Tensor falling = arenas_.falling().col_range(kMostRows - rows, rows);
    const Tensor identity = arenas_.identity(type).row_range(0, cols).col_range(0, cols);
    const auto input = [&] { return below(2) == 0 ? out : apart_from({out}, rows, cols, type); };
    switch (below(14)) {
      case 0:
        return launch(kernel::Zero{out});
      case 1:
        return launch(kernel::Copy{apart_from({out}, rows, cols, any_type()), out});
      case 2:
      case 3:
        return launch(kernel::Copy{x, out});
      case 4:
      case 5:
        return launch(kernel::Add{x, input(), out});
      case 6:
        return launch(kernel::Map{kernel::Map::Function::Sum, input(), x.row_range(0, 1), out, -1, 1});
      case 7:
        return launch(kernel::Map{kernel::Map::Function::Larger, x.col_range(0, 1), input(), out});
      case 8:
        return launch(
            kernel::Matmul{.a = x, .b = identity, .c = out, .transpose_b = true, .accumulate = below(2) == 0});
      case 9:
        return launch(kernel::GatherRows{x, falling, out});
      case 10:
        return launch(kernel::ScatterAddRows{x, falling, out});
      case 11:
        return launch(kernel::MoveRows{as_bytes(x), counting, as_bytes(out), falling});
      case 12:
        return launch(
            kernel::PackColumns{x, {{{cols / 2, cols - cols / 2, 1, 0}, {0, cols / 2, cols > 1 ? 1 : 0, 0}}}, out});
      default:
        break;
    }
    // This one falls back to the CPU.
    if (below(3) == 0)
      launch(kernel::HeadMatmul{1, x, 0, unquantized(identity.row_range(0, 1)), 0, out.col_range(0, 1), 0, true});
  }

  void launch(const Kernel& call) { calls_.push_back(call); }
  void flush() { device_.run(std::exchange(calls_, {}), scratch_); }

  void upload(const Tensor& target, const std::vector<float>& values) {
    std::vector<std::byte> bytes(target.bytes());
    convert_floats(values.data(), DType::F32, bytes.data(), target.dtype, values.size());
    device_.upload(target, bytes.data());
  }

  void upload_random(const Tensor& target) {
    std::vector<float> values(target.cols);
    for (float& value : values) value = static_cast<float>(below(199) - 99);
    upload(target, values);
  }

  void download(const Tensor& source) {
    std::vector<std::byte> bytes(source.bytes());
    device_.download(bytes.data(), source);
    seen_.resize(seen_.size() + source.cols);
    convert_floats(bytes.data(), source.dtype, &seen_.back() + 1 - source.cols, DType::F32, source.cols);
  }

  Device& device_;
  Arenas arenas_;
  DeviceMemory scratch_memory_ = device_.allocate(kScratchBytes);
  std::span<std::byte> scratch_{scratch_memory_.get(), kScratchBytes};
  uint64_t seed_;
  uint64_t draws_ = 0;
  std::vector<Kernel> calls_;
  std::vector<float> seen_;
};

void compare_lists(const char* variable, const char* value, uint64_t first_seed) {
  const std::unique_ptr<Device> device = open_mlx_with(variable, value);
  const std::unique_ptr<Device> cpu = open_device("cpu", 1);
  const uint64_t lists = os::environment("FERRULE_LONG") ? 1500 : 150;
  for (uint64_t seed = first_seed; seed < first_seed + lists; ++seed)
    ASSERT_EQ(RandomList(*device, seed).play(), RandomList(*cpu, seed).play()) << "seed " << seed;
}

TEST(MlxRandomLists, GiveWhatTheCpuGives) { compare_lists("FERRULE_MLX_KERNELS", "", 0); }

// Calls are cut into pieces of a few elements, and most end a batch.
TEST(MlxRandomLists, GiveItInSmallBatches) { compare_lists("FERRULE_MLX_BATCH_BYTES", "600", 10000); }

TEST(MlxRandomLists, GiveItWithoutOurMetalKernels) { compare_lists("FERRULE_MLX_KERNELS", "ops", 20000); }

}  // namespace
}  // namespace ferrule::testing
