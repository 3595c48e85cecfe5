#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "checkpoint/staged_output.h"
#include "hub/hub.h"
#include "plan/pools.h"
#include "ranks/linked_gpus.h"
#include "text/model_text.h"

namespace ferrule {

// What every job that runs a model is told.
struct ModelOptions {
  std::string model;  // a folder or a hub id
  std::string lora;
  bool allow_other_base = false;  // than the one that the adapter was trained on
  std::string chat_template;      // a file
  bool allow_special_tokens = false;
  std::string config_file;            // if set, the model is new and untrained, and `model` has only its tokenizer
  std::vector<std::string> settings;  // KEY=VALUE, in place of the config's
  std::string device = "auto";
  bool all_gpus = false;  // further GPUs take the blocks that do not fit
  bool offload = true;    // and then host memory and the disk
  std::string offload_folder;
  Precision precision;
  MemoryLimits max_memory;
  int64_t max_context = 0;  // 0 for the model's own
  int64_t threads = 0;      // 0 for all cores
  uint64_t seed = 42;
  Compile compile = Compile::Auto;
  bool random_weights = false;
  bool may_lack_head = false;
  bool approximate_experts = false;  // see ExpertPlacement::approximate_misses()
  bool plan_only = false;            // weights are not downloaded
  DownloadProgress on_download;

  // A model that generates is split over the ranks of a group; or, only to plan it, over machines with this much
  // memory.
  Group* pipeline = nullptr;
  std::vector<DescribedNode> described_nodes;
  int ranks_on_machine = 1;

  bool is_split() const { return pipeline != nullptr || !described_nodes.empty(); }
};

// What a training job writes beside its tensors. It is read when the job starts, since the base's folder may be gone
// by the time of a checkpoint.
struct ResultFiles {
  std::vector<PlannedFile> files;
  AdapterRecord::Metadata metadata;  // of the weights' file
};

// A model and its devices, on the way from files to a loaded job: open, choose a plan, reserve, load.
class Runtime {
 public:
  // With `config`, there are no files and the weights are random.
  explicit Runtime(ModelOptions options, std::optional<Config> config = {});

  const ModelOptions& options() const { return options_; }
  const std::filesystem::path& folder() const { return folder_; }
  TextOptions text_options() const {
    return {folder_, adapter_ ? adapter_->folder() : std::filesystem::path(), options_.chat_template,
            options_.allow_special_tokens};
  }
  Device& device() { return pools_.device(); }
  ModelSource& source() { return source_; }
  Model& model() { return source_.model(); }
  DType dtype() const { return source_.dtype(); }
  int threads() const { return threads_; }
  int64_t max_context() { return options_.max_context > 0 ? options_.max_context : model().max_context(); }

  // Adds the matrices of options().lora, if there is one. Its quantization, and any weights that it replaces, are the
  // model's from the start.
  void open_adapter();
  // False in a plan for a model that has not been downloaded.
  bool can_read_weights() const { return !options_.plan_only || folder_ == options_.model; }
  // Throws InputError unless the adapter belongs on this model, or the options allow another base. A split model can
  // tell only once it has its own files.
  void check_base(const StoredAdapter& adapter) const;
  void check_own_adapter() const;
  // A split model gets plain LoRA as a served one does, with each request, so that only rank 0 needs its files.
  struct RequestAdapter {
    std::string path;
    int64_t rank = 0;
  };
  const RequestAdapter& request_adapter() const { return request_adapter_; }
  // All ranks do this together, before their first choice.
  void link_gpus(Group& group, LinkedGpus::Use use) { gpus_ = std::make_unique<LinkedGpus>(group, device(), use); }
  bool has_met_ranks() const { return gpus_ != nullptr; }
  // From the next choice on.
  void keep_only(LayerSpan layers);
  // The device's speed at reading weights, measured at the first call on so many bytes.
  double bytes_per_s(size_t sample_bytes);
  // A second, frozen model with the same vocabulary, which gets the memory that the first leaves.
  ModelSource& open_teacher(const std::string& model, const std::string& quantize);

  // Goes through the worst case of one way to run a job. It returns how many variants of its graphs there will be.
  using DryRun = std::function<size_t(Context& context, size_t way)>;
  enum class Spread : uint8_t { IfNeeded, Never };
  struct Choice {
    size_t way = 0;
    MemoryPlan memory;
  };
  // The first of the ways that fits with all weights on the computing device; else the first that fits with
  // some elsewhere; else the last.
  Choice choose(size_t ways, const DryRun& dry_run, Spread spreading = Spread::IfNeeded);
  // Adds host memory that the job takes for itself to all plans.
  void expect_on_host(const std::string& part, size_t bytes) { pools_.expect_on_host(part, bytes); }
  // Reserves the memory of the last choice, and places the frozen weights.
  Context& reserve();
  void load();

  ResultFiles& result_files() { return result_files_; }

  // Empty unless some experts are not on the computing device.
  std::optional<ExpertCounts> expert_counts() const { return placements_.front().experts().counts(); }

  // The most that this process has held on the computing device, as far as it has looked.
  size_t peak_bytes();
  std::filesystem::path spill_folder() const;

 private:
  MemoryPlan measure(std::vector<size_t> room, const DryRun& dry_run, size_t way);
  MemoryPlan spread(const DryRun& dry_run, size_t way);
  size_t held_bytes(size_t home) const;

  ModelOptions options_;
  int threads_;
  Pools pools_;
  std::unique_ptr<LinkedGpus> gpus_;
  std::filesystem::path folder_;
  std::shared_ptr<const StoredAdapter> adapter_;
  ModelSource source_;
  std::optional<ModelSource> teacher_;
  std::deque<Placement> placements_;  // the model's, then its teacher's
  size_t peak_bytes_ = 0;
  RequestAdapter request_adapter_;
  ResultFiles result_files_;
  double bytes_per_s_ = 0;
};

}  // namespace ferrule
