#include "workers/listing.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace ferrule::workers {

const Found* Listing::by_id(const std::string& id) const {
  const auto model = std::ranges::find(models, id, &Found::id);
  return model == models.end() ? nullptr : &*model;
}

const Found* Listing::by_name(const std::string& name) const {
  if (const Found* model = by_id(name)) return model;
  for (const Found& model : models) {
    if (settings_of(model.id).text("model_alias", model.id) == name) return &model;
  }
  for (const Found& model : models) {
    if (std::ranges::count(model.other_names, name) > 0) return &model;
  }
  return nullptr;
}

Listing::Match Listing::look_up(const std::string& name) const {
  if (name.empty()) return {default_model()};
  if (const Found* model = by_name(name)) return {model};
  const size_t colon = name.rfind(':');
  const Found* model = colon == std::string::npos ? nullptr : by_name(name.substr(0, colon));
  const std::string profile = name.substr(colon + 1);
  if (model == nullptr || !settings_of(model->id).section("profiles").has(profile)) return {};
  return {model, profile};
}

const Found* Listing::default_model() const {
  for (const Found& model : models) {
    if (settings_of(model.id).flag("is_default", false)) return &model;
  }
  // No other model may answer in its place while it cannot be served.
  if (!default_adapter.empty()) return by_id(default_adapter);
  if (!given.empty()) return by_id(given);
  if (std::ranges::count(models, false, &Found::is_adapter) != 1) return nullptr;
  return &*std::ranges::find(models, false, &Found::is_adapter);
}

const Config& Listing::settings_of(const std::string& id) const {
  static const Config kNone(Json::object(), "settings");
  const auto known = settings.find(id);
  return known == settings.end() ? kNone : known->second;
}

Variant Listing::variant_for(const Found& model, const Found& base) const {
  if (!model.is_adapter) return {};
  Variant variant;
  if (model.changes_base) variant.adapter.folder = model.folder.string();
  if (!names_quantization && model.record && model.record->applies_quantization(base.quantized)) {
    variant.quantize = model.record->quantize;
    variant.layers_only = model.record->layers_only;
  }
  return variant;
}

bool Listing::has_variants(const Found& base) const {
  return std::ranges::any_of(models, [&](const Found& model) {
    return model.is_adapter && model.base == base.id && variant_for(model, base) != Variant();
  });
}

bool Listing::has_adapters(const Found& base) const {
  return std::ranges::any_of(models, [&](const Found& model) { return model.is_adapter && model.base == base.id; });
}

ModelSpec Listing::spec_of(const Found& model) const { return spec_of(model, base_of(model)); }

ModelSpec Listing::spec_of(const Found& model, const Found& base) const {
  const Config& own = settings_of(base.id);
  const int64_t most = max_context > 0 ? max_context : base.context;
  ModelSpec spec{.id = base.id,
                 .folder = base.folder.string(),
                 .context = std::min(most, own.count("max_context_window", most)),
                 .variant = variant_for(model, base)};
  const Variant& variant = spec.variant;
  if (!variant.adapter.folder.empty()) {
    spec.id += " with " + model.id;
  } else if (!variant.quantize.empty()) {
    spec.id += format_text(" {}as {}", variant.layers_only ? "with layers " : "", variant.quantize);
  } else {
    // --model makes way for the other workers of its adapters, where memory does not hold them all.
    spec.pinned = own.flag("is_pinned", base.id == given && !has_variants(base));
  }
  if (own.has("ttl_seconds")) spec.ttl_seconds = own.number("ttl_seconds");
  if (!variant.adapter.folder.empty()) return spec;
  spec.adapter_rank = model.rank;
  for (const Found& other : models) {
    if (other.is_adapter && other.base == base.id && variant_for(other, base) == variant)
      spec.adapter_rank = std::max(spec.adapter_rank, other.rank);
  }
  return spec;
}

}  // namespace ferrule::workers
