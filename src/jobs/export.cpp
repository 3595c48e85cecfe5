#include "jobs/export.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "convert/text_files.h"
#include "core/files.h"
#include "placement/base_check.h"
#include "placement/named_tensors.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

constexpr const char* kConfigFile = "config.json";

// The resized tables of a continued adapter, which its successor needs as much.
std::vector<TensorToWrite> frozen_tables(const ModelSource& source) {
  const TableChoices& tables = source.model().table_adapters().choices();
  std::vector<TensorToWrite> entries;
  for (const TableChoice* table : {&tables.embedding, &tables.head}) {
    const ReplacedWeights::Replacement* replacement = source.replaced().find(table->module + ".weight");
    if (replacement == nullptr || replacement->trained) continue;
    const StoredTensor* stored = replacement->tensor;
    const std::string name = frozen_table_name(table->module, !table->tokens.empty(), table->lora.has_value());
    entries.push_back({stored_for_peft(source.written_names().peft, name), stored->float_dtype(), stored->shape,
                       [stored](int64_t first, int64_t count, void* target) {
                         stored->read(first, count, target, stored->float_dtype());
                       }});
  }
  return entries;
}

// What a tied head shares with the embedding, PEFT wants under the head's names too.
std::vector<NamedTensor> copies_for_head(const ModelSource& source, std::span<const NamedTensor> tensors) {
  const bool shares_lora = source.model().table_adapters().choices().shares_lora;
  std::vector<NamedTensor> copies;
  for (const NamedTensor& tensor : tensors) {
    if (source.model().is_embedding(*tensor.parameter) && source.model().head_is_tied()) {
      copies.push_back({std::string(kPeftPrefix) + Model::kHeadName, tensor.shape, tensor.role, tensor.view});
    } else if (shares_lora && tensor.role == Role::LoraColumns) {
      copies.push_back({lora_b_name(kHeadModule), tensor.shape, Role::LoraB, tensor.view});
    } else if (shares_lora && tensor.name.ends_with(".lora_embedding_B")) {
      copies.push_back({lora_a_name(kHeadModule), tensor.shape, Role::LoraColumns, tensor.view});
    }
  }
  return copies;
}

// A stack of experts, as their family's makers store it.
void add_experts(NamedTensor stack, std::vector<NamedTensor>& exported) {
  const ExpertLayout& layout = stack.parameter->expert_layout;
  if (!layout.published_fused.empty()) {
    stack.name = layout.published_fused;
    stack.shape = layout.fused_shape();
    stack.fused = true;
    exported.push_back(std::move(stack));
    return;
  }
  const int64_t each = layout.outputs * layout.inputs;
  for (int64_t expert = 0; expert < layout.experts; ++expert) {
    exported.push_back({layout.of_expert(expert),
                        {layout.outputs, layout.inputs},
                        stack.role,
                        stack.view.col_range(expert * each, each)});
  }
}

void write_config(Json config, DType dtype, const std::filesystem::path& path) {
  drop_unwritten_parts(config);
  config[config.contains("torch_dtype") ? "torch_dtype" : "dtype"] = name_of(dtype);
  if (config.contains("dtype")) config["dtype"] = name_of(dtype);
  write_json_file(path, config);
}

}  // namespace

const char* trained_weights_file(Runtime& runtime) {
  return runtime.source().adapter() ? kPeftAdapterFile : "model.safetensors";
}

std::vector<NamedTensor> as_exported(const ModelSource& source, std::span<const NamedTensor> tensors) {
  const auto has_prefix = [](const NamedTensor& tensor) { return tensor.name.starts_with(kPeftPrefix); };
  const bool of_adapter = source.adapter().has_value();
  std::vector<NamedTensor> exported;
  for (const NamedTensor& tensor : tensors) {
    if (!tensor.parameter->expert_layout.empty()) {
      add_experts(tensor, exported);
      continue;
    }
    exported.push_back(tensor);
    if (of_adapter && !has_prefix(tensor))
      exported.back().name = std::string(kPeftPrefix) + tensor.slice->transformers_name();
  }
  const WrittenNames& names = source.written_names();
  for (NamedTensor& tensor : exported)
    tensor.name = of_adapter ? stored_for_peft(names.peft, tensor.name) : names.transformers.stored(tensor.name);
  return exported;
}

void prepare_export(Runtime& runtime, const std::optional<ModelText>& text) {
  const ModelSource& source = runtime.source();
  ResultFiles& result = runtime.result_files();
  Json config = source.config().json();
  if (!runtime.folder().empty())
    result.files =
        text_files(runtime.text_options(), text, source.adapter() ? TextOutput::Adapter : TextOutput::Model, config);
  if (source.adapter()) {
    const Precision& precision = runtime.options().precision;
    result.metadata = AdapterRecord{sample_base(source), precision.quantize, precision.layers_only}.as_metadata();
  } else {
    result.files.push_back(PlannedFile::whole(kConfigFile, json_text(config, 2)));
  }
  result.metadata["format"] = "pt";
}

size_t exported_text_bytes(Runtime& runtime) {
  constexpr size_t kConfigBytes = 4096;
  size_t bytes = kConfigBytes;
  for (const PlannedFile& file : runtime.result_files().files) bytes += file.size;
  for (const auto& [key, value] : runtime.result_files().metadata) bytes += key.size() + value.size();
  if (!runtime.source().adapter()) return bytes;
  for (const TensorToWrite& table : frozen_tables(runtime.source()))
    bytes += table.shape[0] * table.shape[1] * size_of(table.dtype);
  for (const Parameter& parameter : runtime.model().parameters()) {
    if (parameter.trained && !copies_for_head(runtime.source(), named_slices(parameter, {})).empty())
      bytes += parameter.rows() * parameter.cols() * sizeof(float);
  }
  return bytes;
}

void export_trained(Runtime& runtime, std::span<const NamedTensor> tensors, const std::filesystem::path& folder) {
  const ResultFiles& result = runtime.result_files();
  for (const PlannedFile& file : result.files) {
    std::filesystem::create_directories((folder / file.name).parent_path());
    if (file.name == kConfigFile) {
      write_config(parse_json(file.start, file.name), tensors.front().view.dtype, folder / file.name);
    } else {
      write_file(folder / file.name, file.start);
    }
  }
  std::vector<NamedTensor> exported = as_exported(runtime.source(), tensors);
  std::vector<TensorToWrite> entries;
  if (const auto& adapter = runtime.source().adapter()) {
    adapter->write(folder / kAdapterConfigFile, runtime.source().written_names().peft);
    std::ranges::move(copies_for_head(runtime.source(), tensors), std::back_inserter(exported));
    entries = frozen_tables(runtime.source());
  }
  std::ranges::move(entries_for(runtime.device(), exported), std::back_inserter(entries));
  write_safetensors(folder / trained_weights_file(runtime), entries, result.metadata);
}

}  // namespace ferrule
