// Any range of experts' rows, and of their adapters', reads the same from every layout.
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "checkpoint/adapter/expert_adapter.h"
#include "checkpoint/stored_rows.h"
#include "core/error.h"
#include "core/files.h"
#include "support/scratch_folder.h"

namespace ferrule {
namespace {

using Values = std::vector<float>;

Values counting(int64_t count, float start = 0) {
  Values values(static_cast<size_t>(count));
  std::iota(values.begin(), values.end(), start);
  return values;
}

Values part_of(const Values& values, int64_t first, int64_t count) {
  return {values.begin() + first, values.begin() + first + count};
}

TensorToWrite tensor(const std::string& name, const std::vector<int64_t>& shape, const Values& values) {
  return {name, DType::F32, shape, [values](int64_t first, int64_t count, void* target) {
            std::copy_n(&values[first], count, static_cast<float*>(target));
          }};
}

int64_t any_size() { return *rc::gen::resize(100, rc::gen::inRange<int64_t>(1, 6)); }

bool any_flag() { return *rc::gen::resize(100, rc::gen::arbitrary<bool>()); }

std::pair<int64_t, int64_t> any_range(int64_t size) {
  const int64_t first = *rc::gen::resize(100, rc::gen::inRange<int64_t>(0, size));
  return {first, *rc::gen::resize(100, rc::gen::inRange<int64_t>(1, size - first + 1))};
}

TEST(Experts, RowsComeFromEveryLayout) {
  const testing::ScratchFolder folder;
  EXPECT_TRUE(rc::check([&] {
    const std::vector shape = {any_size(), any_size(), any_size()};
    const int64_t size = shape[1] * shape[2];
    const Values up = counting(shape[0] * size);
    const std::string name = "model.layers.0.block_sparse_moe.switch_mlp.up_proj.weight";
    std::vector<TensorToWrite> single;
    Values fused;
    for (int64_t expert = 0; expert < shape[0]; ++expert) {
      const Values own = part_of(up, expert * size, size);
      single.push_back(tensor("model.layers.0.block_sparse_moe.experts." + std::to_string(expert) + ".w3.weight",
                              {shape[1], shape[2]}, own));
      fused.resize(fused.size() + own.size(), -1);
      fused.insert(fused.end(), own.begin(), own.end());
    }
    const auto [first, rows] = any_range(shape[0] * shape[1]);
    for (const std::vector<TensorToWrite>& layout :
         {single,
          {tensor(name, shape, up)},
          {tensor("model.layers.0.mlp.experts.gate_up_proj", {shape[0], 2 * shape[1], shape[2]}, fused)}}) {
      write_safetensors(folder / "model.safetensors", layout, {});
      const TensorFiles files = TensorFiles::open_model(folder.path());
      Values read(static_cast<size_t>(rows * shape[2]));
      const ExpertLayout others{.experts = shape[0],
                                .outputs = shape[1],
                                .inputs = shape[2],
                                .fused = "model.layers.0.mlp.experts.gate_up_proj",
                                .part = 1,
                                .parts = 2,
                                .prefix = "model.layers.0.block_sparse_moe.experts.",
                                .suffix = ".w3.weight"};
      (files.find(name) != nullptr ? StoredRows::open(files, Json::object(), name, shape, "a test")
                                   : StoredRows::open_experts(files, Json::object(), {}, others, "a test"))
          .read(first, unquantized({reinterpret_cast<std::byte*>(read.data()), DType::F32, rows, shape[2], shape[2]}));
      RC_ASSERT(read == part_of(up, first * shape[2], rows * shape[2]));
    }
  }));
}

// The fused tensor whose own part counts from 0, in the order of the stack. The other parts are -1.
Values fused_by_hand(const ExpertLayout& layout) {
  const int64_t width = layout.parts * layout.outputs;
  Values fused(static_cast<size_t>(layout.experts * width * layout.inputs), -1);
  for (int64_t i = 0; i < layout.experts * layout.outputs * layout.inputs; ++i) {
    const int64_t expert = i / layout.inputs / layout.outputs;
    const int64_t output = i / layout.inputs % layout.outputs;
    const int64_t input = i % layout.inputs;
    const int64_t row =
        layout.interleaved ? output * layout.parts + layout.part : layout.part * layout.outputs + output;
    fused[expert * width * layout.inputs + (layout.transposed ? input * width + row : row * layout.inputs + input)] =
        static_cast<float>(i);
  }
  return fused;
}

TEST(Experts, FusedTensorsAreReadAndWrittenInEveryOrder) {
  const testing::ScratchFolder folder;
  EXPECT_TRUE(rc::check([&] {
    const bool is_bias = any_flag();
    const int64_t parts = any_flag() ? 2 : 1;
    const ExpertLayout layout{.experts = any_size(),
                              .outputs = any_size(),
                              .inputs = is_bias ? 1 : any_size(),
                              .is_bias = is_bias,
                              .fused = "fused",
                              .part = any_flag() ? parts - 1 : 0,
                              .parts = parts,
                              .interleaved = any_flag(),
                              .transposed = !is_bias && any_flag()};
    const Values stack = counting(layout.experts * layout.outputs * layout.inputs);
    const Values fused = fused_by_hand(layout);

    const auto [start, count] = any_range(std::ssize(fused));
    const int64_t cut = any_range(layout.experts * layout.outputs).first;
    Values window(static_cast<size_t>(count), -1);
    const auto bytes = std::as_bytes(std::span(stack));
    const size_t before_cut = cut * layout.inputs * sizeof(float);
    layout.scatter(0, bytes.first(before_cut), sizeof(float), start, std::as_writable_bytes(std::span(window)));
    layout.scatter(cut, bytes.subspan(before_cut), sizeof(float), start, std::as_writable_bytes(std::span(window)));
    RC_ASSERT(window == part_of(fused, start, count));

    write_safetensors(folder / "model.safetensors", std::vector{tensor("fused", layout.fused_shape(), fused)}, {});
    const TensorFiles files = TensorFiles::open_model(folder.path());
    const StoredRows stored = StoredRows::open_experts(files, Json::object(), {}, layout, "a test");
    const int64_t cols = stored.cols();
    const auto [first, rows] = any_range(std::ssize(stack) / cols);
    Values read(static_cast<size_t>(rows * cols));
    stored.read(first, unquantized({reinterpret_cast<std::byte*>(read.data()), DType::F32, rows, cols, cols}));
    RC_ASSERT(read == part_of(stack, first * cols, rows * cols));
  }));
}

TEST(Experts, EachToolsNamesLeadToTransformersParameter) {
  const auto fused = [](const char* module) {
    const ExpertModule parsed = ExpertModule::parse_mlx(module).value();
    return format_text("{} {}/{}{}", parsed.fused(), parsed.fused_part(), parsed.fused_parts(),
                       parsed.interleaved ? " interleaved" : "");
  };
  EXPECT_EQ(fused("l.0.experts.switch_glu.up_proj"), "l.0.experts.gate_up_proj 1/2");
  EXPECT_EQ(fused("l.0.feed_forward.experts.3.w1"), "l.0.feed_forward.experts.gate_up_proj 0/2");
  EXPECT_EQ(fused("l.0.mixer.switch_mlp.fc1"), "l.0.mixer.experts.up_proj 0/1");
  EXPECT_EQ(fused("l.0.mixer.switch_mlp.fc2"), "l.0.mixer.experts.down_proj 0/1");
  EXPECT_EQ(fused("l.0.mixer.experts.3.up_proj"), "l.0.mixer.experts.up_proj 0/1");
  EXPECT_EQ(fused("l.0.mlp.experts.up_proj"), "l.0.mlp.experts.gate_up_proj 1/2 interleaved");
  EXPECT_FALSE(ExpertModule::parse("l.0.mlp.experts.down_proj"));
  EXPECT_FALSE(ExpertModule::parse_mlx("l.0.mlp.shared_experts.up_proj"));
}

TEST(Experts, BIsInterleavedAsInPeft) {
  const testing::ScratchFolder folder;
  EXPECT_TRUE(rc::check([&] {
    const InterleavedB b{any_size(), any_size(), any_size(), any_size(), any_flag()};
    const Values held = counting(b.parts * b.experts * b.outputs * b.rank);
    Values stored;
    for (int64_t row = 0; row < b.parts * b.outputs; ++row) {
      for (int64_t col = 0; col < b.rank * b.experts; ++col) {
        const int64_t matrix = (b.parts_alternate ? row % b.parts : row / b.outputs) * b.experts + col % b.experts;
        const int64_t output = b.parts_alternate ? row / b.parts : row % b.outputs;
        stored.push_back(held[(matrix * b.outputs + output) * b.rank + col / b.experts]);
      }
    }
    const auto [first, count] = any_range(std::ssize(held));
    Values got(static_cast<size_t>(count));
    b.produce([&](int64_t start, int64_t length, float* target) { std::copy_n(&held[start], length, target); }, first,
              count, got.data());
    RC_ASSERT(got == part_of(stored, first, count));

    write_safetensors(folder / "b", std::vector{tensor("b", b.stored_shape(), stored)}, {});
    b.read(*TensorFiles::open_file(folder / "b").find("b"), first, count, got.data());
    RC_ASSERT(got == part_of(held, first, count));
  }));
}

TEST(Experts, GateAndUpWithRanksAndScalesOfTheirOwnAreJoined) {
  const testing::ScratchFolder folder;
  write_file(folder / kAdapterConfigFile,
             R"({"peft_type":"LORA","r":1,"lora_alpha":4,"rank_pattern":{"up_proj":2},"target_modules":"all-linear"})");
  std::vector<TensorToWrite> tensors;
  for (const int expert : {0, 1}) {
    const std::string prefix = "base_model.model.model.layers.0.mlp.experts." + std::to_string(expert);
    const auto start = static_cast<float>(100 * expert);
    tensors.push_back(tensor(prefix + ".gate_proj.lora_A.weight", {1, 1}, counting(1, start + 1)));
    tensors.push_back(tensor(prefix + ".up_proj.lora_A.weight", {2, 1}, counting(2, start + 2)));
    tensors.push_back(tensor(prefix + ".gate_proj.lora_B.weight", {2, 1}, counting(2, start + 10)));
    tensors.push_back(tensor(prefix + ".up_proj.lora_B.weight", {2, 2}, counting(4, start + 20)));
  }
  write_safetensors(folder / kPeftAdapterFile, tensors, {});
  const StoredAdapter adapter = StoredAdapter::open(folder.path());
  const StoredAdapter::Module& module = *adapter.find("model.layers.0.mlp.experts.gate_up_proj");
  EXPECT_EQ(std::tie(module.rank, module.experts, module.scale), std::tuple(3, 2, 4));
  EXPECT_DOUBLE_EQ(adapter.config().scale_for(module.name, 3), 4);

  Values a(4);
  adapter.read_a_rows(module, 1, 4, a.data());
  EXPECT_EQ(a, (Values{2, 3, 101, 102}));
  // Up has half of gate's scale.
  Values b(12);
  adapter.read_b_rows(module, 3, 4, b.data());
  EXPECT_EQ(b, (Values{111, 0, 0, 0, 10, 10.5, 0, 11, 11.5, 0, 60, 60.5}));
}

}  // namespace
}  // namespace ferrule
