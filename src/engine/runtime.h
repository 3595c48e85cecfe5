#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "engine/budget.h"
#include "engine/memory_plan.h"
#include "placement/model_source.h"
#include "weights/hub.h"

namespace ferrule {

// What every job that runs a model is told.
struct ModelOptions {
  std::string model;  // a folder or a hub id
  std::string lora;
  std::string device = "auto";
  std::optional<DType> dtype;
  MemoryLimits max_memory;
  int64_t max_context = 0;  // 0 for the model's own
  int64_t threads = 0;      // 0 for all cores
  uint64_t seed = 42;
  Compile compile = Compile::Auto;
  bool random_weights = false;
  bool plan_only = false;  // weights are not downloaded
  DownloadProgress on_download;
};

// A model and a device, on the way from files to a loaded job: open, measure, reserve, load.
class Runtime {
 public:
  // With `config`, there are no files and the weights are random.
  explicit Runtime(ModelOptions options, std::optional<Config> config = {});

  const ModelOptions& options() const { return options_; }
  const std::filesystem::path& folder() const { return folder_; }
  Device& device() { return *device_; }
  ModelSource& source() { return source_; }
  Model& model() { return source_.model(); }
  DType dtype() const { return source_.dtype(); }
  int threads() const { return threads_; }
  int64_t max_context() { return options_.max_context > 0 ? options_.max_context : model().max_context(); }

  // generation_config.json, or an empty one.
  Config generation_config() const;
  std::vector<int32_t> stop_ids() const;
  // Opens options().lora, if there is one.
  void open_adapter(std::optional<double> dropout = {});

  // Counts what `rehearse` takes, beside the frozen weights. Each list that it flushes as a graph counts
  // `graph_variants` times.
  MemoryPlan measure(const std::function<void(Context&)>& rehearse, size_t graph_variants = 1);
  // Reserves what the last measure() counted, and places the frozen weights.
  Context& reserve();
  void load() { source_.load(*device_, options_.seed, threads_); }

  // The most that this process has held on the device, as far as it has looked.
  size_t peak_bytes();

 private:
  // The process before it reserves anything. Taken once, so that the planner's attempts are comparable.
  struct Baseline {
    size_t device_used, device_free, host_used, host_free;
  };

  PoolPlan pool(const std::string& name, size_t used, size_t free) const;

  ModelOptions options_;
  int threads_;
  std::unique_ptr<Device> device_;
  std::filesystem::path folder_;
  ModelSource source_;
  std::optional<Baseline> baseline_;
  std::optional<Workspace> workspace_;
  std::optional<Context> context_;
  size_t peak_bytes_ = 0;
};

}  // namespace ferrule
