#pragma once

#include "checkpoint/adapter/stored_adapter.h"
#include "core/json.h"

// A fused model's config.json lists its adapters, each by a few values of its update. Unlike a hash, these still match
// once the adapter has been converted to another format or type.
namespace ferrule {

void mark_as_fused(const StoredAdapter& adapter, Json& config);
bool is_fused_into(const StoredAdapter& adapter, const Json& config);

}  // namespace ferrule
