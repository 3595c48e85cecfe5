#include "placement/written_names.h"

#include "models/registry.h"

namespace ferrule {

WrittenNames WrittenNames::of_model(const Config& config, const TensorFiles* files) {
  if (!is_known_family(config)) return {};
  const Family& family = family_of(config);
  const bool is_nested = config.text("model_type") != family.model_type ||
                         (files != nullptr && StoredNames::of_checkpoint(*files).is_nested());
  WrittenNames names{family.stored_names, family.stored_names.in_transformers(), family.mlx_names};
  if (family.keeps_nesting && is_nested) names.peft = StoredNames::nested_for_transformers();
  if (family.keeps_nesting ? is_nested : !family.multimodal_type.empty()) names.mlx = StoredNames::nested_for_mlx();
  return names;
}

WrittenNames WrittenNames::of_adapter(const StoredNames& own) {
  if (own.is_nested()) return {.peft = StoredNames::nested_for_transformers(), .mlx = StoredNames::nested_for_mlx()};
  if (own.is_plain()) return {};
  return {StoredNames::backbone(), own.in_transformers(), StoredNames::backbone()};
}

}  // namespace ferrule
