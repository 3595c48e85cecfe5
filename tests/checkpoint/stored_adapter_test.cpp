#include "checkpoint/adapter/stored_adapter.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cmath>

#include "checkpoint/adapter/adapter_export.h"
#include "core/error.h"
#include "core/files.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace ferrule {
namespace {

using ::testing::ElementsAre;

constexpr const char* kPeft = R"({"peft_type":"LORA","r":2,"lora_alpha":8,"target_modules":["up_proj"]})";
constexpr const char* kMlx = R"({"num_layers":1,"lora_parameters":{"rank":2,"scale":20.0,"dropout":0.0}})";
constexpr const char* kPmetal = R"({"r":2,"alpha":6.0,"target_modules":["up_proj"],"use_rslora":false})";
const std::string kUp = "model.layers.3.mlp.up_proj";

// Its elements are 0, step, 2 step and so on.
TensorToWrite matrix(const std::string& name, int64_t rows, int64_t cols, float step = 1) {
  return {name, DType::F32, {rows, cols}, [step](int64_t first, int64_t count, void* target) {
            for (int64_t i = 0; i < count; ++i) static_cast<float*>(target)[i] = step * static_cast<float>(first + i);
          }};
}

std::vector<TensorToWrite> peft_pair(const std::string& module, int64_t rank = 2) {
  return {matrix("base_model.model." + module + ".lora_A.weight", rank, 3),
          matrix("base_model.model." + module + ".lora_B.weight", 4, rank)};
}

// scale * B A
std::vector<double> update_of(const StoredAdapter& adapter, const StoredAdapter::Module& module) {
  std::vector<float> a(module.rank * module.inputs);
  std::vector<float> b(module.outputs * module.rank);
  adapter.read_a(module, a.data());
  adapter.read_b(module, b.data());
  std::vector<double> update(module.outputs * module.inputs);
  for (int64_t i = 0; i < std::ssize(update); ++i) {
    for (int64_t k = 0; k < module.rank; ++k) {
      update[i] += module.scale * b[i / module.inputs * module.rank + k] * a[k * module.inputs + i % module.inputs];
    }
  }
  return update;
}

class StoredAdapters : public ::testing::Test {
 protected:
  StoredAdapter open(const std::string& config, const char* file, const std::vector<TensorToWrite>& tensors) {
    write_file(folder / kAdapterConfigFile, config);
    write_safetensors(folder / file, tensors, {});
    return StoredAdapter::open(folder.path());
  }

  testing::ScratchFolder folder;
};

TEST_F(StoredAdapters, TransposesThoseOfMlx) {
  const auto adapter = open(kMlx, kMlxAdapterFile, {matrix(kUp + ".lora_a", 3, 2), matrix(kUp + ".lora_b", 2, 4)});
  const StoredAdapter::Module& module = *adapter.find(kUp);
  EXPECT_EQ(std::tie(module.rank, module.inputs, module.outputs, module.scale), std::tuple(2, 3, 4, 20));
  std::vector<float> a(6);
  adapter.read_a(module, a.data());
  EXPECT_THAT(a, ElementsAre(0, 2, 4, 1, 3, 5));
  EXPECT_EQ(adapter.config().alpha, 40);
  EXPECT_THAT(adapter.config().kept, ElementsAre(std::pair("layers_to_transform", "[3]")));
}

TEST_F(StoredAdapters, SkipsThePlaceholdersOfPmetal) {
  const auto adapter =
      open(kPmetal, kPmetalAdapterFile,
           {matrix("layers.3.mlp.up_proj.lora_a", 2, 3), matrix("layers.3.mlp.up_proj.lora_b", 4, 2),
            matrix("layers.3.mlp.down_proj.lora_a", 1, 4, 0), matrix("layers.3.mlp.down_proj.lora_b", 3, 1, 0)});
  ASSERT_EQ(adapter.modules().size(), 1);
  EXPECT_EQ(adapter.find(kUp)->scale, 3);
  EXPECT_THAT(adapter.config().target_modules, ElementsAre("up_proj"));
}

TEST_F(StoredAdapters, RefusesWhatIsNotPlainLoraByName) {
  const auto with = [&](const std::string& name) {
    auto tensors = peft_pair(kUp);
    tensors.push_back(matrix("base_model.model." + name, 4, 1));
    open(kPeft, kPeftAdapterFile, tensors);
  };
  EXPECT_ERROR(with(kUp + ".lora_magnitude_vector"), InputError, "DoRA");
  EXPECT_ERROR(with("lm_head.lora_A.weight"), InputError, "lacks the tensor base_model.model.lm_head.lora_B");
  EXPECT_ERROR(with("lm_head.token_adapter.trainable_tokens_delta"), InputError, "lists 0 tokens");
  EXPECT_ERROR(with("model.norm.weight"), InputError, "model.norm.weight is no part");
  EXPECT_ERROR(with("model.layers.0.mlp.up_proj.lora_B.weight"), InputError, "layers.0.mlp.up_proj.lora_A.weight");
  EXPECT_ERROR(open(kPeft, kPeftAdapterFile, peft_pair(kUp, 3)), InputError, "have rank 3");
  EXPECT_ERROR(open(kPeft, kPeftAdapterFile, {}), InputError, "no LoRA tensors");
  EXPECT_ERROR(open(R"({"lora_parameters":{"rank":2}})", kMlxAdapterFile, {}), InputError, "'scale' is missing");
  EXPECT_ERROR(open("[]", kMlxAdapterFile, {}), InputError, "none of PEFT's");
}

TEST_F(StoredAdapters, TellTrainedCopiesFromFrozenTablesUnderEachOfPeftsNames) {
  auto tensors = peft_pair(kUp);
  for (const std::string name : {"lm_head.modules_to_save.default.weight", "lm_head.original_module.weight",
                                 "model.embed_tokens.token_adapter.base_layer.weight"})
    tensors.push_back(matrix("base_model.model." + name, 9, 3));
  const auto adapter = open(R"({"peft_type":"LORA","r":2,"modules_to_save":["lm_head"]})", kPeftAdapterFile, tensors);
  EXPECT_EQ(adapter.saved().trained.at("lm_head.weight")->name, tensors[2].name);
  EXPECT_EQ(adapter.saved().frozen.at("lm_head.weight")->name, tensors[3].name);
  EXPECT_EQ(adapter.saved().frozen.at("model.embed_tokens.weight")->name, tensors[4].name);
  EXPECT_EQ(adapter.vocabulary().size_on(4), 9);
  EXPECT_TRUE(adapter.changes_base());
}

TEST_F(StoredAdapters, RefusesPickles) {
  EXPECT_ERROR(open(kPeft, "adapter_model.bin", {}), InputError, "pickle");
  EXPECT_ERROR(StoredAdapter::open(folder / "adapter_model.bin"), InputError, "pickle");
}

TEST_F(StoredAdapters, MustFitTheModel) {
  const auto adapter = open(kPeft, kPeftAdapterFile, peft_pair(kUp));
  using Projections = std::vector<StoredAdapter::Projection>;
  EXPECT_NO_THROW(adapter.check_fits(Projections{{kUp, 3, 4}, {"model.layers.3.mlp.down_proj", 4, 3}}));
  EXPECT_ERROR(adapter.check_fits(Projections{}), InputError, "lora_A.weight fits no projection");
  EXPECT_ERROR(adapter.check_fits(Projections{{kUp, 3, 5}}), InputError, "lora_B.weight has shape [4, 2]");
  EXPECT_ERROR(adapter.check_fits(Projections{{kUp, 3, 4}, {"model.layers.4.mlp.up_proj", 3, 4}}), InputError,
               "lacks the tensors of model.layers.4");
}

TEST_F(StoredAdapters, KeepEveryUpdateOnTheWayToMlxAndBack) {
  std::vector<TensorToWrite> tensors = peft_pair(kUp, 2);
  std::ranges::move(peft_pair("model.layers.0.mlp.down_proj", 5), std::back_inserter(tensors));
  const auto original = open(R"({"peft_type":"LORA","r":2,"lora_alpha":3,"use_rslora":true,
                                 "rank_pattern":{"down_proj":5},"alpha_pattern":{"down_proj":-40}})",
                             kPeftAdapterFile, tensors);
  export_adapter(original, AdapterFormat::Mlx, {}, "", {folder / "mlx"});
  export_adapter(StoredAdapter::open(folder / "mlx"), AdapterFormat::Peft, {}, "", {folder / "peft"});

  const auto returned = StoredAdapter::open(folder / "peft");
  EXPECT_THAT(returned.config().target_modules, ElementsAre("model.layers.0.mlp.down_proj", kUp));
  for (const StoredAdapter::Module& module : original.modules()) {
    const auto expected = update_of(original, module);
    const auto got = update_of(returned, *returned.find(module.name));
    for (size_t i = 0; i < got.size(); ++i) EXPECT_NEAR(got[i], expected[i], 1e-6 * std::abs(expected[i]));
  }
}

TEST_F(StoredAdapters, AnyValueInAConfigIsReadOrRefused) {
  open(kMlx, kMlxAdapterFile, {matrix(kUp + ".lora_a", 3, 2), matrix(kUp + ".lora_b", 2, 4)});
  open(kPmetal, kPmetalAdapterFile, {matrix(kUp + ".lora_a", 2, 3), matrix(kUp + ".lora_b", 4, 2)});
  const auto mostly = [](const char* usual) -> std::string {
    return *rc::gen::inRange(0, 4) > 0 ? usual
                                       : *rc::gen::element("null", "true", "\"2\"", "[]", "{}", "-1", "0.5", "1e308");
  };
  EXPECT_TRUE(rc::check([&] {
    const std::string config =
        *rc::gen::arbitrary<bool>()
            ? format_text(R"({{"r":{},"alpha":{},"use_rslora":{},"base_model":{}}})", mostly("2"), mostly("6"),
                          mostly("false"), mostly("null"))
            : format_text(R"({{"fine_tune_type":{},"lora_parameters":{{"rank":{},"scale":{},"dropout":{}}}}})",
                          mostly("\"lora\""), mostly("2"), mostly("20"), mostly("0"));
    os::File(folder / kAdapterConfigFile, os::File::Mode::Replace).write(config);
    try {
      RC_ASSERT(std::isfinite(static_cast<float>(StoredAdapter::open(folder.path()).find(kUp)->scale)));
    } catch (const InputError& error) {
      RC_ASSERT(std::string(error.what()).starts_with(folder.path().string()));
    }
  }));
}

}  // namespace
}  // namespace ferrule
