#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "settings/table.h"
#include "workers/local_pool.h"

namespace ferrule::workers {

// A server's settings for its models and their memory, and the options of the pool that follow from them.
class ServeSetup {
 public:
  ServeSetup();

  void add_settings(settings::Table& table);
  // Once they are parsed: the limits of requests and of memory.
  void settle_limits(const settings::Table& table);
  // Once the ranks are known: the caches, and where the models are. This may download one.
  void settle_sources();

  PoolOptions pool;

 private:
  void add_source_settings(settings::Table& table);
  void add_memory_settings(settings::Table& table);
  void settle_caches();

  std::filesystem::path base_path_;
  std::vector<std::pair<std::string, std::string>> adapters_;
  bool hub_cache_ = true;
  std::string guard_ = "balanced";
  double guard_gib_ = 0;
  std::optional<size_t> disk_cache_bytes_;
};

}  // namespace ferrule::workers
