// Any range of experts' rows, and of their adapters', reads the same from every layout.
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "checkpoint/adapter/expert_adapter.h"
#include "checkpoint/stored_rows.h"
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
      const ExpertLayout others{"model.layers.0.mlp.experts.gate_up_proj",  1,           2, "",
                                "model.layers.0.block_sparse_moe.experts.", ".w3.weight"};
      (files.find(name) != nullptr ? StoredRows::open(files, Json::object(), name, shape, "a test")
                                   : StoredRows::open_experts(files, Json::object(), {}, others, shape, "a test"))
          .read(first, unquantized({reinterpret_cast<std::byte*>(read.data()), DType::F32, rows, shape[2], shape[2]}));
      RC_ASSERT(read == part_of(up, first * shape[2], rows * shape[2]));
    }
  }));
}

TEST(Experts, BIsInterleavedAsInPeft) {
  const testing::ScratchFolder folder;
  EXPECT_TRUE(rc::check([&] {
    const InterleavedB b{any_size(), any_size(), any_size(), any_size()};
    const Values held = counting(b.parts * b.experts * b.outputs * b.rank);
    Values stored;
    for (int64_t row = 0; row < b.parts * b.outputs; ++row) {
      for (int64_t col = 0; col < b.rank * b.experts; ++col) {
        const int64_t matrix = row / b.outputs * b.experts + col % b.experts;
        stored.push_back(held[(matrix * b.outputs + row % b.outputs) * b.rank + col / b.experts]);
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
