#include "engine/convert_source.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/log.h"
#include "core/quantize.h"
#include "models/model.h"
#include "placement/loader.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

bool same_values(const StoredMatrix& a, const StoredMatrix& b) {
  const auto step = ceil_div<int64_t>(1 << 16, a.cols);
  std::vector<float> left;
  std::vector<float> right;
  for (int64_t row = 0; row < a.rows && left == right; row += step) {
    left.resize(static_cast<size_t>(std::min(step, a.rows - row) * a.cols));
    right.resize(left.size());
    a.read(row, float_rows(left, a.cols));
    b.read(row, float_rows(right, a.cols));
  }
  return left == right;
}

}  // namespace

WeightMatrix float_rows(std::vector<float>& values, int64_t cols) {
  return unquantized({reinterpret_cast<std::byte*>(values.data()), DType::F32, std::ssize(values) / cols, cols, cols});
}

ConvertSource::ConvertSource(std::filesystem::path folder, std::optional<TensorFiles> weights, uint64_t seed)
    : folder_(std::move(folder)),
      config_(Config::read(folder_ / "config.json")),
      weights_(std::move(weights)),
      seed_(seed) {
  // For its refusal of other quantizers' checkpoints, which would else be refused for a missing tensor.
  configured_format(config_.json(), "", DType::F32);
  if (!weights_) dtype_ = parse_float_dtype(config_.text("dtype", config_.text("torch_dtype", "bfloat16")));
  list_tensors();
  if (!weights_) return;
  dtype_ = std::ranges::find_if(tensors_, [](const auto& tensor) { return !tensor.format.quantized(); })->format.dtype;
  untie_if_head_differs();
  report_unused();
}

void ConvertSource::list_tensors() {
  const std::unique_ptr<Model> model = make_model(config_);
  tensors_.clear();
  for (const Parameter& parameter : model->parameters()) {
    if (parameter.role == Role::Constant) continue;
    for (const NamedTensor& named : named_slices(parameter, {})) {
      SourceTensor& tensor =
          tensors_.emplace_back(SourceTensor{named.name, named.shape, named.role, {.dtype = dtype_}});
      if (weights_) {
        tensor.stored = StoredMatrix::open(*weights_, config_.json(), tensor.name, tensor.shape,
                                           "the checkpoint in " + folder_.string());
        tensor.format = tensor.stored->format;
      } else if (const auto format = configured_format(config_.json(), tensor.module(), dtype_)) {
        if (tensor.is_matrix() && can_hold(*format, tensor.cols())) tensor.format = *format;
      }
    }
  }
}

// Like transformers, keeps a stored head that differs from the embedding it is said to be tied to.
void ConvertSource::untie_if_head_differs() {
  if (!config_.flag("tie_word_embeddings", false) || weights_->find(Model::kHeadName) == nullptr) return;
  const SourceTensor& embedding = *std::ranges::find(tensors_, Role::Embedding, &SourceTensor::role);
  const StoredMatrix head =
      StoredMatrix::open(*weights_, config_.json(), Model::kHeadName, embedding.shape, folder_.string());
  if (same_values(*embedding.stored, head)) return;
  notice("{} ties {} to the embedding, but the stored tensors differ; both are kept", config_.origin(),
         Model::kHeadName);
  Json untied = config_.json();
  untied["tie_word_embeddings"] = false;
  config_ = Config(untied, config_.origin());
  list_tensors();
}

void ConvertSource::report_unused() const {
  std::set<const StoredTensor*> used;
  for (const SourceTensor& tensor : tensors_) {
    used.insert({tensor.stored->codes, tensor.stored->scales, tensor.stored->biases});
  }
  std::vector<std::string_view> unused;
  for (const StoredTensor& tensor : weights_->tensors()) {
    const bool expected = tensor.name.starts_with("lm_head.") || tensor.name.ends_with(".inv_freq");
    if (!expected && !used.contains(&tensor)) unused.push_back(tensor.name);
  }
  if (unused.empty()) return;
  notice("{} tensors that the config does not use are left out, such as {}", unused.size(), unused.front());
}

void ConvertSource::merge(const StoredAdapter& adapter) {
  std::vector<StoredAdapter::Projection> projections;
  for (SourceTensor& tensor : tensors_) {
    if (tensor.role != Role::Matrix || tensor.name == Model::kHeadName) continue;
    projections.push_back({tensor.module(), tensor.cols(), tensor.rows()});
    tensor.update = adapter.find(tensor.module());
  }
  adapter.check_fits(projections);
  adapter_ = &adapter;
}

void ConvertSource::read(const SourceTensor& tensor, int64_t first_row, const WeightMatrix& target) const {
  if (tensor.stored) {
    tensor.stored->read(first_row, target);
    return;
  }
  // The values of a checkpoint in its own type, as when loading.
  const int64_t count = target.rows() * target.cols;
  std::vector<float> made(static_cast<size_t>(count));
  std::vector<float> values(made.size());
  const ValueSource random = initial_values(seed_, static_cast<float>(config_.number("initializer_range", 0.02)));
  random({tensor.name, tensor.shape, tensor.role, {.dtype = dtype_}}, first_row * target.cols, count, made.data());
  convert_floats(made.data(), dtype_, values.data(), DType::F32, values.size());
  encode_rows(values.data(), target);
}

}  // namespace ferrule
