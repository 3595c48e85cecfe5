#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "core/dtype.h"
#include "hub/hub.h"

namespace ferrule {

using ConvertProgress = std::function<void(uint64_t weights_done, uint64_t weights)>;

struct ConvertOptions {
  std::string model;  // a folder or a hub id
  std::string lora;   // merged into the model, or converted itself if `format` is an adapter's
  std::string output;
  std::string format;    // hf, mlx, gguf, peft or mlx-adapter; if empty, what the rest implies
  std::string quantize;  // one of MLX's or GGUF's names, or "none"; if empty, weights keep their format where they can
  std::optional<DType> dtype;
  uint64_t shard_bytes = 5'000'000'000;
  std::string expert_clusters;  // "training", or a cluster_manifest.json; if set, experts are ordered by cluster
  std::string chat_template;    // a file, in place of the adapter's and the model's
  bool overwrite = false;
  bool force = false;  // write although rounding loses the adapter's update
  bool allow_other_base = false;
  bool random_weights = false;
  uint64_t seed = 42;
  int64_t threads = 0;  // 0 for all cores
  DownloadProgress on_download;
  ConvertProgress on_progress;
};

// What rounding to the output's format did to an adapter's update D. R is the change that the weights really got.
struct MergeQuality {
  double lost = 0;   // how far <R, D> / <D, D> may be from 1; at most 1
  double noise = 0;  // |R - D| / |D|

  bool holds_update() const { return lost <= 0.02 && noise < 1; }
};

struct ConvertResult {
  std::filesystem::path path;
  std::string format;
  uint64_t bytes = 0;
  uint64_t parameters = 0;
  std::map<std::string, int64_t> matrices;  // how many have each format
  std::optional<MergeQuality> merge;
};

// Streams the weights in small pieces, so that their size does not matter. The output appears whole or not at all.
ConvertResult convert(const ConvertOptions& options);

}  // namespace ferrule
