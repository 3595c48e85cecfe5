#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/adapter/adapter_config.h"
#include "checkpoint/adapter/adapter_record.h"
#include "checkpoint/saved_weights.h"

namespace ferrule {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kPeftAdapterFile = "adapter_model.safetensors";
constexpr const char* kMlxAdapterFile = "adapters.safetensors";
constexpr const char* kPmetalAdapterFile = "lora_weights.safetensors";

class ExpertFactors;

// A LoRA adapter as PEFT, mlx-lm or pMetal saved it, seen in PEFT's terms. A module adds scale * B A x. For the
// embedding x is the one-hot vector of a token.
class StoredAdapter {
 public:
  struct Module {
    std::string name;  // "model.layers.0.mlp.up_proj"
    int64_t rank = 0;
    int64_t inputs = 0;
    int64_t outputs = 0;
    double scale = 1;
    const StoredTensor* a = nullptr;
    const StoredTensor* b = nullptr;
    // Of a layer's experts (see expert_adapter.h). The dimensions above are then those of one part of one expert.
    int64_t experts = 0;
    int64_t parts = 1;
    std::shared_ptr<const ExpertFactors> factors;  // unless they are stored as PEFT fuses them
    // Whether gate and up alternate in the model's parameter, and so in PEFT's B. PEFT's own files do not tell, so for
    // them only a copy that for_model() made has this set.
    bool interleaved = false;

    int64_t a_rows() const { return std::max<int64_t>(experts, 1) * rank; }
    int64_t b_rows() const { return parts * std::max<int64_t>(experts, 1) * outputs; }
    Module for_model(bool parts_alternate) const {
      Module copy = *this;
      copy.interleaved = parts_alternate;
      return copy;
    }
  };

  // A module of the model that can take an adapter.
  struct Projection {
    std::string name;
    int64_t inputs = 0;
    int64_t outputs = 0;
    int64_t experts = 0;
  };

  // What it makes of a model's number of tokens.
  struct Vocabulary {
    std::optional<int64_t> of_tables;  // if it brings an embedding or a head
    int64_t of_token_rows = 0;         // their highest id plus one

    int64_t size_on(int64_t of_model) const { return of_tables.value_or(std::max(of_model, of_token_rows)); }
  };

  // Throws InputError for other methods than LoRA, and for tensors that are no part of it.
  static StoredAdapter open(const std::filesystem::path& folder_or_weights_file);
  // Whether the folder has an adapter's config.
  static bool is_in(const std::filesystem::path& folder);

  // With the modules under PEFT's names, AdapterConfig::write makes of it the same adapter for PEFT.
  const AdapterConfig& config() const { return config_; }
  // Sorted by name, and never empty.
  const std::vector<Module>& modules() const { return modules_; }
  int64_t highest_rank() const { return std::ranges::max(modules_, {}, &Module::rank).rank; }
  // Null if the module is not adapted.
  const Module* find(std::string_view name) const;

  // Where its tokenizer and template lie, if it has any.
  const std::filesystem::path& folder() const { return folder_; }
  const TensorFiles& files() const { return files_; }
  const SavedWeights& saved() const { return saved_; }
  // Only adapters that Ferrule trained have one.
  const std::optional<AdapterRecord>& record() const { return record_; }
  // Whether it changes more than projections, and so cannot be applied to single requests beside others.
  bool changes_base() const;
  Vocabulary vocabulary() const;
  // Those that its files have. All else here has the declared names.
  const StoredNames& names() const { return names_; }
  // Those of a multimodal model's vision tower, which text never passes. They are left out.
  size_t vision_tensors() const { return vision_tensors_; }

  // Differs whenever its effect may.
  std::string identity() const;

  // Several threads may read at once.
  void read_a(const Module& module, float* target) const;  // [a_rows, inputs]
  void read_b(const Module& module, float* target) const;  // [b_rows, rank]
  void read_a_rows(const Module& module, int64_t first_row, int64_t rows, float* target) const;
  void read_b_rows(const Module& module, int64_t first_row, int64_t rows, float* target) const;
  // Each column of the embedding's A, which belongs to a token, as a row.
  void read_a_columns(const Module& module, int64_t first, int64_t count, float* target) const;

  // Throws InputError for a module that the model lacks or has in another shape, or a listed target without tensors.
  void check_fits(std::span<const Projection> projections) const;

 private:
  std::string origin_;
  std::filesystem::path folder_;
  TensorFiles files_;
  AdapterConfig config_;
  std::vector<Module> modules_;
  SavedWeights saved_;
  std::optional<AdapterRecord> record_;
  bool transposed_ = false;
  StoredNames names_;
  size_t vision_tensors_ = 0;
};

// Columns of a stored matrix, each as a row of the target.
void read_columns(const StoredTensor& matrix, int64_t first, int64_t count, float* target);

}  // namespace ferrule
