#include "engine/export.h"

#include <nlohmann/json.hpp>

#include "core/files.h"
#include "placement/loader.h"
#include "weights/staged_output.h"

namespace ferrule {

const char* trained_weights_file(Runtime& runtime) {
  return runtime.source().adapter() ? kPeftAdapterFile : "model.safetensors";
}

void export_trained(Runtime& runtime, std::span<const NamedTensor> tensors, const std::filesystem::path& folder) {
  if (const auto& adapter = runtime.source().adapter()) {
    adapter->write(folder / kAdapterConfigFile);
  } else {
    Json config = runtime.source().config().json();
    config.erase("quantization");
    config.erase("quantization_config");
    config[config.contains("torch_dtype") ? "torch_dtype" : "dtype"] = name_of(tensors.front().view.dtype);
    if (config.contains("dtype")) config["dtype"] = name_of(tensors.front().view.dtype);
    write_json_file(folder / "config.json", config);
    for (const PlannedFile& file : companion_files(runtime.folder())) {
      std::filesystem::create_directories((folder / file.name).parent_path());
      write_file(folder / file.name, file.start);
    }
  }
  save_tensors(runtime.device(), tensors, folder / trained_weights_file(runtime));
}

}  // namespace ferrule
