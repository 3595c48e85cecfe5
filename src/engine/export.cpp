#include "engine/export.h"

#include <array>
#include <nlohmann/json.hpp>

#include "core/files.h"
#include "placement/loader.h"

namespace ferrule {
namespace {

constexpr std::array kCompanionFiles = {"generation_config.json", "tokenizer.json", "tokenizer_config.json",
                                        "special_tokens_map.json", "chat_template.jinja"};

}  // namespace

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
    for (const char* name : kCompanionFiles) {
      if (std::filesystem::exists(runtime.folder() / name))
        write_file(folder / name, read_file(runtime.folder() / name));
    }
  }
  save_tensors(runtime.device(), tensors, folder / trained_weights_file(runtime));
}

}  // namespace ferrule
