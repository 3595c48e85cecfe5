#pragma once

#include <cstdint>
#include <future>
#include <optional>
#include <vector>

#include "placement/expert_cache.h"
#include "placement/loader.h"

namespace ferrule {

// A use is one expert that one pass needs, for however many tokens.
struct ExpertCounts {
  int64_t device_hits = 0;  // uses of experts in the computing device's memory
  int64_t memory_hits = 0;  // in RAM beside a GPU
  int64_t disk_misses = 0;
  int64_t prefetched = 0;  // experts read ahead of their use
  size_t bytes_read = 0;   // from the disk
  size_t bytes_uploaded = 0;
  double stall_seconds = 0;  // spent waiting for those bytes

  ExpertCounts since(const ExpertCounts& earlier) const {
    return {device_hits - earlier.device_hits,    memory_hits - earlier.memory_hits,
            disk_misses - earlier.disk_misses,    prefetched - earlier.prefetched,
            bytes_read - earlier.bytes_read,      bytes_uploaded - earlier.bytes_uploaded,
            stall_seconds - earlier.stall_seconds};
  }
};

// One layer's experts in up to three tiers: the computing device, RAM beside a GPU, and the disk. The first two keep
// those that were used most of late. A miss waits for its expert, so the result is that of a resident layer.
class TieredExperts final : public ExpertStore {
 public:
  struct Tier {
    Context* context = nullptr;
    int64_t slots = 0;
  };
  using Readers = std::array<RowReader, 3>;

  TieredExperts(const ExpertParameters& parameters, Tier device, Tier memory, int threads, ExpertCounts& counts);

  // Adds what the two tiers start with to their transfers. `disk` may be empty if RAM has a slot for every expert.
  void start(const Readers& source, Readers disk, std::vector<Transfer>& to_device, std::vector<Transfer>& to_memory);
  // RAM's copy of any biases, for the experts that the CPU computes. The caller fills it.
  const std::array<Tensor, 3>& memory_biases() const { return memory_biases_; }
  // Starts to read these from the disk into RAM, on another thread.
  void prefetch(std::vector<int32_t> experts);

  void for_each_wave(const ExpertPass& pass, const Visit& visit) override;
  void run(const ExpertPass& pass) override;

  // Called when a pass has reached this layer, with its number of tokens.
  std::function<void(int64_t tokens)> on_pass;
  // For a lone token, the pass's stand-in takes the place of an expert on disk, which is then read for later.
  bool approximates = false;

 private:
  struct Routing {
    std::vector<int32_t> lists;  // the pass's; empty while planning
    std::span<const int32_t> offsets;
    std::vector<int32_t> used;
  };

  Routing await_routing(const ExpertPass& pass);
  std::vector<int32_t> skip_misses(const ExpertPass& pass, Routing& routing);
  std::vector<int32_t> lacking(const ExpertCache& cache, std::span<const int32_t> experts) const;
  void visit_waves(ExpertCache& cache, const ExpertPass& pass, const Routing& routing, std::span<const int32_t> experts,
                   const Visit& visit);
  void run_in_memory(const ExpertPass& pass, const Routing& routing);
  std::vector<Transfer> transfers_of(std::span<const ExpertCache::Fill> fills, const Readers& readers) const;
  void fetch(const ExpertCache& cache, std::span<const ExpertCache::Fill> fills);

  ExpertParameters parameters_;
  ExpertCache device_;
  std::optional<ExpertCache> memory_;
  std::array<Tensor, 3> memory_biases_;
  int threads_;
  ExpertCounts& counts_;
  Readers disk_;
  std::vector<float> scores_;
  std::future<size_t> prefetching_;  // gives the bytes that it read
};

}  // namespace ferrule
