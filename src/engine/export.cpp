#include "engine/export.h"

#include <nlohmann/json.hpp>

#include "core/files.h"
#include "placement/named_tensors.h"
#include "weights/expert_names.h"
#include "weights/staged_output.h"

namespace ferrule {

const char* trained_weights_file(Runtime& runtime) {
  return runtime.source().adapter() ? kPeftAdapterFile : "model.safetensors";
}

std::vector<NamedTensor> as_exported(std::span<const NamedTensor> tensors) {
  std::vector<NamedTensor> exported;
  for (const auto& [name, shape, role, view] : tensors) {
    if (role != Parameter::Role::Experts) {
      exported.push_back({name, shape, role, view});
      continue;
    }
    const ExpertModule module = ExpertModule::parse(name.substr(0, name.rfind('.'))).value();
    const int64_t each = shape[1] * shape[2];
    for (int64_t expert = 0; expert < shape[0]; ++expert)
      exported.push_back(
          {module.of_expert(expert) + ".weight", {shape[1], shape[2]}, role, view.col_range(expert * each, each)});
  }
  return exported;
}

void export_trained(Runtime& runtime, std::span<const NamedTensor> tensors, const std::filesystem::path& folder) {
  if (const auto& adapter = runtime.source().adapter()) {
    adapter->write(folder / kAdapterConfigFile);
  } else {
    Json config = runtime.source().config().json();
    config.erase("quantization");
    config.erase("quantization_config");
    // The layers that predict further tokens are left out.
    if (config.contains("num_nextn_predict_layers")) config["num_nextn_predict_layers"] = 0;
    config[config.contains("torch_dtype") ? "torch_dtype" : "dtype"] = name_of(tensors.front().view.dtype);
    if (config.contains("dtype")) config["dtype"] = name_of(tensors.front().view.dtype);
    write_json_file(folder / "config.json", config);
    for (const PlannedFile& file : companion_files(runtime.folder())) {
      std::filesystem::create_directories((folder / file.name).parent_path());
      write_file(folder / file.name, file.start);
    }
  }
  save_tensors(runtime.device(), as_exported(tensors), folder / trained_weights_file(runtime));
}

}  // namespace ferrule
