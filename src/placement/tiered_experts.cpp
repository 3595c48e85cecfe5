#include "placement/tiered_experts.h"

#include <algorithm>
#include <cmath>

#include "core/stopwatch.h"
#include "ops/stack_scope.h"

namespace ferrule {
namespace {

// A use counts half after this many further tokens.
constexpr double kHalfLifeTokens = 256;
// With more rows for each expert, uploading it takes less time than a CPU's products.
constexpr int64_t kRowsWorthUploading = 32;
// An upload that is not needed costs several uses, so it takes a clear lead: this factor, and this score.
constexpr float kPromotionMargin = 3;
constexpr float kPromotionScore = 24;
// A disk serves several reads at once, however few cores there are.
constexpr int kFewestReaders = 4;

}  // namespace

TieredExperts::TieredExperts(const ExpertParameters& parameters, Tier device, Tier memory, int threads,
                             ExpertCounts& counts)
    : parameters_(parameters),
      device_(*device.context, parameters, device.slots),
      threads_(std::max(threads, kFewestReaders)),
      counts_(counts),
      scores_(static_cast<size_t>(parameters.count())) {
  if (memory.context == nullptr) return;
  memory_.emplace(*memory.context, parameters, memory.slots);
  for (const size_t i : parameters.present()) {
    if (const Parameter* bias = parameters.biases[i]) {
      memory_biases_[i] = memory.context->workspace()[Region::Weights].take(
          bias->slices.front().format.dtype, parameters.count(), parameters.rows_each(i));
    }
  }
}

std::vector<Transfer> TieredExperts::transfers_of(std::span<const ExpertCache::Fill> fills,
                                                  const Readers& readers) const {
  std::vector<Transfer> transfers;
  for (const auto& [expert, target] : fills) {
    for (const size_t i : parameters_.present()) {
      const auto read = [&reader = readers[i], first = expert * parameters_.rows_each(i)](
                            int64_t row, const WeightMatrix& host) { reader(first + row, host); };
      transfers.push_back({target[i], read});
    }
  }
  return transfers;
}

void TieredExperts::start(const Readers& source, Readers disk, std::vector<Transfer>& to_device,
                          std::vector<Transfer>& to_memory) {
  disk_ = std::move(disk);
  const Readers& readers = disk_.back() ? disk_ : source;
  std::ranges::move(transfers_of(device_.start_with(0), readers), std::back_inserter(to_device));
  if (!memory_) return;
  const auto fills = memory_->start_with(static_cast<int32_t>(device_.slots()));
  std::ranges::move(transfers_of(fills, readers), std::back_inserter(to_memory));
}

void TieredExperts::fetch(const ExpertCache& cache, std::span<const ExpertCache::Fill> fills) {
  const Stopwatch watch;
  Device& device = cache.context().workspace().device();
  std::vector<ExpertCache::Fill> from_disk;
  for (const ExpertCache::Fill& fill : fills) {
    if (!memory_ || !memory_->holds(fill.expert)) {
      from_disk.push_back(fill);
      continue;
    }
    const ExpertMatrices held = memory_->matrices_of(fill.expert);
    for (const size_t i : parameters_.present()) upload_matrix(device, fill.target[i], held[i]);
  }
  Loader(device, threads_).load(transfers_of(from_disk, disk_), Loader::OnStop::Finish);
  counts_.bytes_read += from_disk.size() * parameters_.bytes_each();
  if (memory_ && &cache == &device_) counts_.bytes_uploaded += fills.size() * parameters_.bytes_each();
  counts_.stall_seconds += watch.seconds();
}

void TieredExperts::prefetch(std::vector<int32_t> experts) {
  ExpertCache& cache = memory_ ? *memory_ : device_;
  if (prefetching_.valid() || !cache.context().workspace().device().info().host_addressable) return;
  std::erase_if(experts, [&](int32_t expert) { return expert < 0 || expert >= parameters_.count(); });
  std::ranges::sort(experts);
  experts.erase(std::ranges::unique(experts).begin(), experts.end());
  std::vector<int32_t> missing = lacking(cache, lacking(device_, experts));
  if (missing.empty()) return;
  // Nothing else touches this layer until await_routing() has waited for it.
  prefetching_ = std::async(std::launch::async | std::launch::deferred, [this, &cache, experts, missing] {
    size_t bytes = 0;
    std::vector<float> scores = scores_;
    for (const int32_t expert : missing) scores[expert] = INFINITY;
    cache.admit(missing, scores, 1, experts, [&](std::span<const ExpertCache::Fill> fills) {
      Loader(cache.context().workspace().device(), threads_).load(transfers_of(fills, disk_), Loader::OnStop::Finish);
      bytes = fills.size() * parameters_.bytes_each();
    });
    return bytes;
  });
}

// Best first.
std::vector<int32_t> TieredExperts::lacking(const ExpertCache& cache, std::span<const int32_t> experts) const {
  std::vector<int32_t> missing;
  std::ranges::copy_if(experts, std::back_inserter(missing), [&](int32_t expert) { return !cache.holds(expert); });
  std::ranges::stable_sort(missing, std::greater(), [&](int32_t expert) { return scores_[expert]; });
  return missing;
}

TieredExperts::Routing TieredExperts::await_routing(const ExpertPass& pass) {
  Routing routing;
  Stream& stream = device_.context().stream();
  stream.on_host([&] {
    routing.lists.resize(static_cast<size_t>(pass.lists.cols));
    stream.download(routing.lists.data(), pass.lists);
    routing.offsets = std::span(routing.lists).first(static_cast<size_t>(pass.offsets.cols));
    if (prefetching_.valid()) {
      const Stopwatch watch;
      const size_t bytes = prefetching_.get();
      counts_.bytes_read += bytes;
      counts_.prefetched += static_cast<int64_t>(bytes / parameters_.bytes_each());
      counts_.stall_seconds += watch.seconds();
    }
    const auto fade = static_cast<float>(std::exp2(-static_cast<double>(pass.x.rows) / kHalfLifeTokens));
    // A long pass counts as its last part, so that scores mean the same after prefill and decoding.
    const auto weight = static_cast<float>(std::min(1.0, kHalfLifeTokens / static_cast<double>(pass.x.rows)));
    for (int32_t expert = 0; expert < parameters_.count(); ++expert) {
      const int32_t rows = routing.offsets[expert + 1] - routing.offsets[expert];
      scores_[expert] = scores_[expert] * fade + weight * static_cast<float>(rows);
      if (rows == 0) continue;
      routing.used.push_back(expert);
      const bool in_memory = memory_ && memory_->holds(expert);
      ++(device_.holds(expert) ? counts_.device_hits : in_memory ? counts_.memory_hits : counts_.disk_misses);
    }
    if (on_pass) on_pass(pass.x.rows);
  });
  return routing;
}

// What has to be fetched anyway may as well stay, if it is used more than something that the cache has.
void TieredExperts::visit_waves(ExpertCache& cache, const ExpertPass& pass, const Routing& routing,
                                std::span<const int32_t> experts, const Visit& visit) {
  const auto fill = [&](std::span<const ExpertCache::Fill> fills) { fetch(cache, fills); };
  cache.admit(lacking(cache, experts), scores_, 1, experts, fill);
  cache.for_each_wave(pass, experts, routing.offsets, fill, visit);
}

void TieredExperts::for_each_wave(const ExpertPass& pass, const Visit& visit) {
  const Routing routing = await_routing(pass);
  visit_waves(device_, pass, routing, routing.used, visit);
}

// Takes them out of the routing, and returns them.
std::vector<int32_t> TieredExperts::skip_misses(const ExpertPass& pass, Routing& routing) {
  if (!approximates || pass.x.rows > 1) return {};
  std::vector<int32_t> missing = lacking(device_, routing.used);
  if (memory_) missing = lacking(*memory_, missing);
  for (const int32_t expert : missing) std::erase(routing.used, expert);
  return missing;
}

void TieredExperts::run(const ExpertPass& pass) {
  Routing routing = await_routing(pass);
  const std::vector<int32_t> skipped = skip_misses(pass, routing);
  Context& context = device_.context();
  const bool few_rows = pass.out.rows <= kRowsWorthUploading * parameters_.count();
  // A plan must hold for all smaller passes, so it goes both ways.
  if (memory_ && (few_rows || routing.lists.empty())) run_in_memory(pass, routing);
  if (!memory_ || !few_rows || routing.lists.empty())
    visit_waves(device_, pass, routing, routing.used,
                [&](const ExpertWave& wave) { ops::run_wave(context, pass, wave); });
  if (skipped.empty()) return;
  for (const int32_t expert : skipped)
    context.launch(kernel::Copy{pass.stand_in, pass.out.row_range(routing.offsets[expert], 1)});
  context.stream().flush();
  prefetch(skipped);
}

// The GPU computes the experts that it has, and meanwhile the CPU computes the others.
void TieredExperts::run_in_memory(const ExpertPass& pass, const Routing& routing) {
  Context& gpu = device_.context();
  Context& cpu = memory_->context();
  cpu.stream().set_dry_run(gpu.stream().is_dry_run());
  std::vector<int32_t> here;
  std::vector<int32_t> there;
  for (const int32_t expert : routing.used) (device_.holds(expert) ? here : there).push_back(expert);

  StackScope scope(cpu);
  const auto take = [&](DType dtype, int64_t rows, int64_t cols) { return scope.take(dtype, rows, cols); };
  const int64_t chosen = pass.out.rows / pass.x.rows;
  const int64_t tokens = std::min(pass.x.rows, kRowsWorthUploading * parameters_.count() / chosen);
  ExpertPass copy = ExpertPass::lay_out(take(pass.x.dtype, tokens, pass.x.cols), parameters_.count(), chosen,
                                        pass.gated.cols, pass.activation, take);
  copy.biases = memory_biases_;
  if (!there.empty()) {
    gpu.stream().download(copy.x.data, pass.x);
    cpu.stream().upload(copy.lists, routing.lists.data());
  }
  device_.for_each_wave(pass, here, routing.offsets, {},
                        [&](const ExpertWave& wave) { ops::run_wave(gpu, pass, wave); });
  visit_waves(*memory_, copy, routing, there, [&](const ExpertWave& wave) { ops::run_wave(cpu, copy, wave); });
  cpu.stream().flush();

  for (size_t next = 0; next < there.size();) {
    const int32_t first = routing.offsets[there[next]];
    int32_t end = first;
    while (next < there.size() && routing.offsets[there[next]] == end) end = routing.offsets[there[next++] + 1];
    gpu.stream().upload(pass.out.row_range(first, end - first), copy.out.address(first));
  }
  if (const std::vector<int32_t> best = lacking(device_, there); !best.empty() && scores_[best[0]] >= kPromotionScore) {
    device_.admit(std::span(best).first(1), scores_, kPromotionMargin, here,
                  [&](std::span<const ExpertCache::Fill> fills) { fetch(device_, fills); });
  }
}

}  // namespace ferrule
