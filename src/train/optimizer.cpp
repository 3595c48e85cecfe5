#include "train/optimizer.h"

#include <algorithm>
#include <cmath>

namespace ferrule {
namespace {

Tensor part_of(const Tensor& buffer, int64_t offset, const Parameter& parameter) {
  return buffer.col_range(offset, parameter.rows() * parameter.cols()).reshaped(parameter.rows(), parameter.cols());
}

}  // namespace

Optimizer::Optimizer(Context& context, Parameters& parameters, DType dtype) : context_(context) {
  const auto group_of = [](const Parameter& parameter) {
    if ((parameter.is_vector() && parameter.role != Parameter::Role::Convolution) || !parameter.decays)
      return kUndecayed;
    return parameter.role == Parameter::Role::Embedding ? kEmbedding : kDecayed;
  };
  // The gaps that align each parameter hold zeros, and AdamW keeps them so.
  std::vector<Parameter*> trained;
  int64_t size = 0;
  for (const Group group : {kDecayed, kEmbedding, kUndecayed}) {
    for (Parameter& parameter : parameters) {
      if (!parameter.trained || group_of(parameter) != group) continue;
      trained.push_back(&parameter);
      placed_.push_back({&parameter, size});
      size += round_up<int64_t>(parameter.rows() * parameter.cols(), Arena::kAlignment / 2);
    }
    group_offsets_.at(group + 1) = size;
  }

  Workspace& workspace = context.workspace();
  master_ = workspace[dtype == DType::F32 ? Region::Weights : Region::Optimizer].take(DType::F32, 1, size);
  if (dtype != DType::F32) working_ = workspace[Region::Weights].take(dtype, 1, size);
  for (Tensor* buffer : {&gradient_, &m_, &v_}) *buffer = workspace[Region::Optimizer].take(DType::F32, 1, size);
  squared_norm_ = workspace[Region::Optimizer].take(DType::F32, 1, 1);

  for (size_t i = 0; i < trained.size(); ++i) {
    const auto part = [&](const Tensor& buffer) { return part_of(buffer, placed_[i].offset, *trained[i]); };
    trained[i]->master = part(master_);
    trained[i]->weight = {part(working_ && !trained[i]->float32 ? working_ : master_), part(gradient_)};
  }
}

void Optimizer::refresh_working_copy() {
  if (working_) context_.launch(kernel::Copy{.x = master_, .out = working_});
  context_.stream().flush();
}

double Optimizer::gradient_norm() {
  context_.launch(kernel::SumSquares{gradient_, squared_norm_});
  float squared = 0;
  context_.stream().download(&squared, squared_norm_);
  return std::sqrt(squared);
}

void Optimizer::apply(const Update& update) {
  for (const Group group : {kDecayed, kEmbedding, kUndecayed}) {
    const int64_t first = group_offsets_.at(group);
    const int64_t count = group_offsets_.at(group + 1) - first;
    if (count == 0) continue;
    const auto part = [&](const Tensor& buffer) { return buffer ? buffer.col_range(first, count) : Tensor{}; };
    context_.launch(kernel::AdamW{.master = part(master_),
                                  .gradient = part(gradient_),
                                  .m = part(m_),
                                  .v = part(v_),
                                  .working = part(working_),
                                  .gradient_scale = static_cast<float>(update.gradient_scale),
                                  .learning_rate = static_cast<float>(
                                      group == kEmbedding ? update.embedding_learning_rate : update.learning_rate),
                                  .weight_decay = static_cast<float>(
                                      std::array{update.weight_decay, update.embedding_weight_decay, 0.0}.at(group)),
                                  .beta1 = static_cast<float>(update.beta1),
                                  .beta2 = static_cast<float>(update.beta2),
                                  .correction1 = static_cast<float>(1 - std::pow(update.beta1, update.number)),
                                  .correction2 = static_cast<float>(1 - std::pow(update.beta2, update.number))});
  }
  context_.stream().flush();
}

void Optimizer::discard_gradients() {
  context_.launch(kernel::Zero{gradient_});
  context_.stream().flush();
}

int64_t Optimizer::parameter_count() const {
  int64_t count = 0;
  for (const auto& [parameter, offset] : placed_) count += parameter->rows() * parameter->cols();
  return count;
}

std::vector<NamedTensor> Optimizer::working_copies() const {
  std::vector<NamedTensor> tensors;
  for (const auto& [parameter, offset] : placed_)
    std::ranges::move(named_slices(*parameter, parameter->weight.value), std::back_inserter(tensors));
  return tensors;
}

std::vector<NamedTensor> Optimizer::moments() const {
  std::vector<NamedTensor> both = named(m_, ".m");
  for (NamedTensor& tensor : named(v_, ".v")) both.push_back(std::move(tensor));
  return both;
}

std::vector<NamedTensor> Optimizer::named(const Tensor& buffer, const char* suffix) const {
  std::vector<NamedTensor> tensors;
  for (const auto& [parameter, offset] : placed_) {
    for (NamedTensor& tensor : named_slices(*parameter, part_of(buffer, offset, *parameter))) {
      tensor.name += suffix;
      tensors.push_back(std::move(tensor));
    }
  }
  return tensors;
}

}  // namespace ferrule
