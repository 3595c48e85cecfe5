#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "models/model.h"
#include "weights/adapter_config.h"
#include "weights/safetensors.h"

namespace ferrule {

// A model, its adapter, and where their values come from. Everything that can be wrong with the files is found
// here, before any device memory is taken.
class ModelSource {
 public:
  // Without `weights` the values are random. Without `dtype` the checkpoint's own is used.
  ModelSource(Config config, std::optional<TensorFiles> weights, std::optional<DType> dtype);

  // A PEFT folder. Its modules and ranks are those of its tensors.
  void open_adapter(const std::filesystem::path& folder, std::optional<double> dropout = {});
  // An untrained adapter on the modules that the config's targets name.
  void create_adapter(const AdapterConfig& config);

  Model& model() { return *model_; }
  const Config& config() const { return config_; }
  DType dtype() const { return dtype_; }
  const std::optional<AdapterConfig>& adapter() const { return adapter_; }
  // Tells checkpoints of the same shape apart, from the start of each tensor.
  uint64_t fingerprint() const;

  // Fills the placed parameters: a trained one's master, and any other's value.
  void load(Device& device, uint64_t seed, int threads) const;

  static constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
  static constexpr const char* kAdapterConfigFile = "adapter_config.json";

 private:
  std::vector<NamedTensor> tensors(bool of_adapter) const;

  Config config_;
  std::optional<TensorFiles> weights_;
  std::unique_ptr<Model> model_;
  DType dtype_;
  std::optional<AdapterConfig> adapter_;
  std::optional<TensorFiles> adapter_weights_;
};

}  // namespace ferrule
