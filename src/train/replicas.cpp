#include "train/replicas.h"

#include <algorithm>

#include "ranks/group.h"
#include "ranks/linked_gpus.h"

namespace ferrule {
namespace {

// A block has one layer or more, so this many cover the parameter's. Vectors are too small to go by themselves.
size_t blocks_until_whole(const Model& model, const Parameter& parameter) {
  if (model.is_head(parameter) && !model.head_is_tied()) return 0;
  const auto layer = parameter.owner.layer_index();
  return model.layer_count() - (layer && !parameter.is_vector() ? *layer : 0);
}

bool needs_staging(const Group& group, const Device& device) {
  return !device.info().host_addressable && group.gpus == nullptr;
}

}  // namespace

Replicas::Round::~Round() {
  if (replicas_ == nullptr) return;
  if (LinkedGpus* gpus = replicas_->group_.gpus) gpus->abandon();
  replicas_->group_.abandon();
  replicas_->started_ = 0;
}

Replicas::Replicas(Group& group, Context& context, const Model& model, const Optimizer& optimizer)
    : group_(group), context_(context), optimizer_(optimizer), ready_(model.layer_count() + 1) {
  const std::vector<Optimizer::Placed>& layout = optimizer.layout();
  for (size_t i = 0; i < layout.size(); ++i) {
    const int64_t end = i + 1 < layout.size() ? layout[i + 1].offset : optimizer.gradients().cols;
    std::vector<Range>& ranges = ready_[blocks_until_whole(model, *layout[i].parameter)];
    if (ranges.empty() || ranges.back().first + ranges.back().count != layout[i].offset)
      ranges.push_back({layout[i].offset});
    ranges.back().count = end - ranges.back().first;
  }
  if (needs_staging(group, context.workspace().device())) staging_.resize(optimizer.gradients().cols);
}

size_t Replicas::host_bytes(const Group& group, const Device& device, const Model& model) {
  size_t bytes = Group::kHostBytes;
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.trained && needs_staging(group, device)) bytes += parameter.rows() * parameter.cols() * sizeof(float);
  }
  return bytes;
}

StepShare Replicas::share(bool whole_micro_batches) const {
  return {group_.rank(), group_.size(), whole_micro_batches};
}

std::span<float> Replicas::on_host(const Tensor& buffer, Range range) {
  const Tensor part = buffer.col_range(range.first, range.count);
  if (staging_.empty()) {
    context_.stream().flush();
    context_.workspace().device().synchronize();
    return {part.as<float>(), static_cast<size_t>(range.count)};
  }
  const auto copy = std::span(staging_).subspan(range.first, range.count);
  context_.stream().download(copy.data(), part);
  return copy;
}

void Replicas::put_back(const Tensor& buffer) {
  if (!staging_.empty()) context_.stream().upload(buffer, staging_.data());
}

void Replicas::sum_next_gradients() {
  for (const Range& range : ready_.at(started_++)) {
    if (group_.gpus != nullptr) {
      context_.stream().on_host(
          [&] { group_.gpus->start_sum(optimizer_.gradients().col_range(range.first, range.count)); });
    } else {
      group_.start(Post::Work::Sum, on_host(optimizer_.gradients(), range));
    }
  }
}

void Replicas::combine(bool gradients, std::vector<float>& scores, std::span<double> figures) {
  while (gradients && started_ < ready_.size()) sum_next_gradients();
  combined_ = scores;
  combined_.insert(combined_.end(), figures.begin(), figures.end());
  group_.start(Post::Work::Sum, combined_);
  group_.finish_work();
  if (group_.gpus != nullptr) group_.gpus->finish();
  std::copy_n(combined_.begin(), scores.size(), scores.begin());
  std::ranges::copy(std::span(combined_).last(figures.size()), figures.begin());
  if (gradients) put_back(optimizer_.gradients());
}

void Replicas::copy_from_first() {
  const Round round(this);
  for (const Tensor& buffer : optimizer_.masters_and_moments()) {
    if (group_.gpus != nullptr) {
      context_.stream().on_host([&] { group_.gpus->copy_from_first(buffer); });
      continue;
    }
    group_.start(Post::Work::CopyFromFirst, on_host(buffer, {0, buffer.cols}));
    group_.finish_work();
    put_back(buffer);
  }
}

}  // namespace ferrule
