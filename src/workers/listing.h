#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "workers/discovery.h"
#include "workers/model_slot.h"
#include "workers/settings.h"

namespace ferrule::workers {

// The models, adapters and settings at one moment. No call reads the disk.
struct Listing {
  struct Match {
    const Found* model = nullptr;
    std::string profile;
  };

  std::vector<Found> models;  // each adapter's base is among them
  SettingsByModel settings;
  std::string given;  // the id of --model
  std::string default_adapter;
  int64_t max_context = 0;          // --max-context
  bool names_quantization = false;  // --quantize, which then holds for all adapters

  const Found* by_id(const std::string& id) const;
  // By id, alias or other name.
  const Found* by_name(const std::string& name) const;
  // The same, also as NAME:PROFILE; an empty name is the default model.
  Match look_up(const std::string& name) const;
  const Found* default_model() const;
  const Config& settings_of(const std::string& id) const;
  // Of the worker that serves it. Adapters share their base's, unless they change its weights or were trained on
  // another quantization of it.
  ModelSpec spec_of(const Found& model) const;
  // The same for versions that may differ from the listed ones. Both are the base for a model without an adapter.
  ModelSpec spec_of(const Found& model, const Found& base) const;
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): a base is its own, and callers pass no temporaries
  const Found& base_of(const Found& model) const { return model.is_adapter ? *by_id(model.base) : model; }
  Variant variant_for(const Found& model, const Found& base) const;
  // Whether any adapter of this model needs a further worker.
  bool has_variants(const Found& base) const;
  bool has_adapters(const Found& base) const;
};

}  // namespace ferrule::workers
