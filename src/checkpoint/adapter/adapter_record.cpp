#include "checkpoint/adapter/adapter_record.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/quantize.h"

namespace ferrule {
namespace {

constexpr const char* kKey = "ferrule";
constexpr int kFormatVersion = 1;

}  // namespace

std::optional<AdapterRecord> AdapterRecord::read(const Metadata& metadata) {
  const auto entry = metadata.find(kKey);
  if (entry == metadata.end()) return std::nullopt;
  const Json fields = parse_json(entry->second, "its record of its base");
  AdapterRecord record;
  try {
    if (fields.at("format_version") != kFormatVersion) {
      throw InputError("its record of its base has format_version {}, so a newer Ferrule wrote it; upgrade to use it",
                       json_text(fields["format_version"]).substr(0, 20));
    }
    fields.at("quantize").get_to(record.quantize);
    fields.at("layers_only").get_to(record.layers_only);
    fields.at("base_quantized").get_to(record.base.quantized);
    fields.at("norms").get_to(record.base.norms);
    fields.at("matrices").get_to(record.base.matrices);
  } catch (const Json::exception& error) {
    throw InputError("its record of its base is damaged: {}", error.what());
  }
  if (!record.quantize.empty()) parse_weight_format(record.quantize, DType::F32);
  return record;
}

AdapterRecord::Metadata AdapterRecord::as_metadata() const {
  return {{kKey, json_text({{"format_version", kFormatVersion},
                            {"quantize", quantize},
                            {"layers_only", layers_only},
                            {"base_quantized", base.quantized},
                            {"norms", base.norms},
                            {"matrices", base.matrices}})}};
}

}  // namespace ferrule
