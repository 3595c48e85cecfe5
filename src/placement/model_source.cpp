#include "placement/model_source.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/quantize.h"
#include "placement/named_tensors.h"
#include "placement/random_experts.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

constexpr int64_t kBlockElements = 1 << 16;

std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

// Random values are those of a checkpoint in `dtype`, whatever format they are then given.
RowReader random_rows(NamedTensor tensor, DType dtype, ValueSource values) {
  tensor.view.dtype = dtype;
  return
      [tensor = std::move(tensor), dtype, values = std::move(values)](int64_t first_row, const WeightMatrix& target) {
        const int64_t cols = target.cols;
        if (target.format == WeightFormat{.dtype = dtype}) {
          values(tensor, first_row * cols, target.rows() * cols, target.codes.data);
          return;
        }
        const int64_t step = std::min(target.rows(), ceil_div(kBlockElements, cols));
        std::vector<float> made(static_cast<size_t>(step * cols));
        std::vector<float> widened(made.size());
        for (int64_t done = 0; done < target.rows(); done += step) {
          const int64_t rows = std::min(step, target.rows() - done);
          values(tensor, (first_row + done) * cols, rows * cols, made.data());
          convert_floats(made.data(), dtype, widened.data(), DType::F32, rows * cols);
          encode_rows(widened.data(), target.row_range(done, rows));
        }
      };
}

// An adapter's token rows may lie past the end of the stored embedding and head.
bool has_grown(const Parameter::Slice& slice, const StoredRows& stored) {
  return is_table(module_of(slice.name)) && slice.size > stored.matrices().front().rows;
}

// Reads zeros for the rows past the stored end.
RowReader padded_reader(const StoredRows& stored) {
  return [&stored](int64_t first_row, const WeightMatrix& target) {
    const int64_t known = std::clamp<int64_t>(stored.matrices().front().rows - first_row, 0, target.rows());
    if (known > 0) stored.read(first_row, target.row_range(0, known));
    const std::vector<float> zeros(static_cast<size_t>(target.cols));
    for (int64_t row = known; row < target.rows(); ++row) encode_rows(zeros.data(), target.row_range(row, 1));
  };
}

// That of the embedding or, if it is quantized, of the last norm.
DType float_type_of(const Model& model, const StoredModel& stored) {
  const WeightFormat& embedding = stored.rows.at(Model::kEmbeddingName).format();
  if (!embedding.quantized()) return embedding.dtype;
  const auto norm = std::ranges::find_if(model.parameters(), [](const Parameter& parameter) {
    return parameter.role == Role::Norm && parameter.owner.part == Owner::Part::Head;
  });
  return stored.rows.at(norm->slices.front().name).format().dtype;
}

}  // namespace

ModelSource::ModelSource(const Config& config, std::optional<TensorFiles> weights, const Precision& precision,
                         uint64_t seed, std::shared_ptr<const StoredAdapter> adapter, bool may_lack_head)
    : weights_(std::move(weights)),
      written_names_(WrittenNames::of_model(config, weights_ ? &*weights_ : nullptr)),
      names_(weights_ ? StoredNames::of_checkpoint(*weights_, written_names_.mlx) : StoredNames()),
      config_(weights_ ? untie_if_needed(decoder_config(config), *weights_, names_) : decoder_config(config)),
      seed_(seed),
      stored_adapter_(std::move(adapter)) {
  // Embedding models are saved as the decoder alone.
  const bool is_bare = may_lack_head && names_.is_bare() && weights_->find(Model::kHeadName) == nullptr;
  declare_model(!is_bare || with_family_defaults(config_).flag("tie_word_embeddings", false));
  base_is_tied_ = model_->head_is_tied();
  // This refuses the checkpoints of other quantizers by name, before a missing tensor would.
  configured_format(config_.json(), "", DType::F32);
  if (weights_) {
    stored_ = StoredModel::open(*model_, config_, *weights_, names_);
    stored_dtype_ = float_type_of(*model_, stored_);
  } else {
    stored_dtype_ = parse_float_dtype(config_.text("dtype", config_.text("torch_dtype", "bfloat16")));
    random_experts_ = std::make_shared<RandomExperts>(
        random_reader({"experts", {RandomExperts::kRuns, RandomExperts::kRunValues}, Role::Matrix}, 1));
  }
  dtype_ = precision.dtype.value_or(stored_dtype_);
  if (stored_adapter_) replace_weights();
  choose_formats(precision);
}

void ModelSource::declare_model(bool has_head) {
  const auto has_tensor = [this](const std::string& name) {
    return weights_ && weights_->find(names_.stored(name)) != nullptr;
  };
  model_ = make_model(config_, {has_tensor, has_head});
}

void ModelSource::choose_formats(const Precision& precision) {
  const WeightFormat wanted =
      precision.quantizes() ? parse_weight_format(precision.quantize, stored_dtype_) : WeightFormat{};
  // Another format of as many bits would only add error to experts that were published in MXFP4.
  const bool keeps_mxfp4 = has_mxfp4_experts(config_.json()) && wanted.bits >= 4;
  size_t quantized = 0;
  size_t requantized = 0;
  size_t too_narrow = 0;
  for (Parameter& parameter : model_->parameters()) {
    for (Parameter::Slice& slice : parameter.slices) {
      slice.format = {.dtype = parameter.role == Role::Constant || parameter.float32 ? DType::F32 : dtype_};
      const ReplacedWeights::Replacement* replacement = replaced_.find(slice.name);
      if (parameter.is_vector() || (replacement != nullptr && replacement->trained)) continue;
      const bool is_table = parameter.role == Role::Embedding || slice.name == Model::kHeadName;
      auto found =
          weights_ ? stored_format(slice) : configured_format(config_.json(), module_of(slice.name), stored_dtype_);
      // Without files to tell, what checkpoints usually spare is spared.
      if (!weights_ && found && (parameter.spared || (is_table && found->mode == Quantization::BlockFp8)))
        found.reset();
      if (found && found->quantized() && can_hold(*found, parameter.width)) slice.format = *found;

      if (!wanted.quantized() || parameter.spared || (is_table && precision.layers_only)) continue;
      if (!can_hold(wanted, parameter.width)) {
        ++too_narrow;
        continue;
      }
      ++quantized;
      if (name_of(slice.format) == name_of(wanted) || (keeps_mxfp4 && slice.format.mode == Quantization::MxFp4))
        continue;
      requantized += slice.format.quantized() ? 1 : 0;
      slice.format = wanted;
    }
  }
  if (wanted.quantized() && quantized == 0) {
    throw InputError("{} quantizes groups of {} weights, and no matrix of this model has rows of such groups",
                     precision.quantize, wanted.group);
  }
  if (too_narrow > 0)
    notice("{} matrices stay as they are, since groups of {} do not divide their rows", too_narrow, wanted.group);
  if (requantized > 0) notice("{} matrices are quantized already, and quantizing them again adds error", requantized);
}

std::string ModelSource::quantization() const {
  std::set<std::string> names;
  for (const Parameter& parameter : model_->parameters()) {
    for (const Parameter::Slice& slice : parameter.slices) {
      if (slice.format.quantized() && !parameter.trained) names.insert(name_of(slice.format));
    }
  }
  std::string joined;
  for (const std::string& name : names) joined.append(joined.empty() ? "" : ", ").append(name);
  return joined;
}

void ModelSource::draw_for_training() {
  stored_dtype_ = DType::F32;
  random_experts_.reset();
  for (Parameter& parameter : model_->parameters()) parameter.random_gain = 1;
}

std::set<std::string> ModelSource::shards_for(const Parameter& parameter) const {
  std::set<std::string> shards;
  for (const Parameter::Slice& slice : parameter.slices) {
    const auto stored = stored_.rows.find(slice.name);
    if (stored == stored_.rows.end() || replacements_.contains(slice.name)) continue;
    for (const StoredMatrix& matrix : stored->second.matrices()) {
      for (const StoredTensor* plane : {matrix.codes, matrix.scales, matrix.biases}) {
        if (plane != nullptr) shards.insert(weights_->shard_of(*plane));
      }
    }
  }
  return shards;
}

uint64_t ModelSource::fingerprint() const {
  uint64_t key = 0;
  for (const Parameter& parameter : model_->parameters()) {
    // Constants come from the maths library, whose last bit may differ on another machine.
    if (parameter.role == Role::Constant || !model_->keeps(parameter)) continue;
    for (const Parameter::Slice& slice : parameter.slices) {
      std::vector<float> row(static_cast<size_t>(parameter.shape_of(slice).back()));
      reader(parameter, slice)(
          0, unquantized({reinterpret_cast<std::byte*>(row.data()), DType::F32, 1, std::ssize(row), std::ssize(row)}));
      for (const float value : row) key = random_bits(key, std::bit_cast<uint32_t>(value));
    }
  }
  return key;
}

std::string ModelSource::identity() const {
  std::string text = format_text("{}\n{}\n{}\n{} {}\n", json_text(config_.json()),
                                 weights_ ? weights_->stamp() : format_text("seed {}", seed_),
                                 stored_adapter_ ? stored_adapter_->identity() : "", name_of(dtype_), fingerprint());
  for (const Parameter& parameter : model_->parameters()) {
    for (const Parameter::Slice& slice : parameter.slices)
      text += format_text("{} {} ", name_of(slice.format), slice.format.group);
  }
  return text;
}

RowReader ModelSource::reader(const Parameter& parameter, const Parameter::Slice& slice) const {
  if (parameter.role == Role::Constant) {
    return [&parameter](int64_t, const WeightMatrix& target) { encode_rows(parameter.constant.data(), target); };
  }
  if (const StoredRows* stored = stored_rows(slice.name)) {
    if (has_grown(slice, *stored)) return padded_reader(*stored);
    return [&matrix = *stored, cols = stored->cols()](int64_t first_row, const WeightMatrix& target) {
      // A vector may be stored as a matrix.
      matrix.read(first_row,
                  target.cols == cols ? target : unquantized(target.codes.reshaped(target.cols / cols, cols)));
    };
  }
  if (parameter.role == Role::TokenRows || (parameter.is_adapter() && stored_adapter_))
    return adapter_reader(parameter, slice);
  if (parameter.role == Role::Experts && random_experts_)
    return std::bind_front(&RandomExperts::read, random_experts_, random_key(seed_, slice.name));
  return random_reader({slice.name, parameter.shape_of(slice), parameter.role, {}, &parameter}, parameter.random_gain);
}

RowReader ModelSource::random_reader(const NamedTensor& tensor, float gain) const {
  const bool is_adapter = tensor.role == Role::LoraA || tensor.role == Role::LoraB;
  return random_rows(tensor, is_adapter ? DType::F32 : stored_dtype_,
                     initial_values(seed_, gain * static_cast<float>(config_.number("initializer_range", 0.02))));
}

const StoredRows* ModelSource::base_rows(const std::string& name) const {
  const auto stored = stored_.rows.find(name);
  return stored == stored_.rows.end() ? nullptr : &stored->second;
}

const StoredRows* ModelSource::stored_rows(const std::string& name) const {
  const auto replacement = replacements_.find(name);
  return replacement == replacements_.end() ? base_rows(name) : &replacement->second;
}

WeightFormat ModelSource::stored_format(const Parameter::Slice& slice) const {
  const StoredRows* stored = stored_rows(slice.name);
  return stored != nullptr ? stored->format() : slice.format;
}

bool ModelSource::is_stored_ready(const Parameter::Slice& slice) const {
  const StoredRows* stored = stored_rows(slice.name);
  if (!reads_in_place_ || stored == nullptr || stored->is_transposed() || has_grown(slice, *stored)) return false;
  const WeightFormat& format = stored->format();
  return format == slice.format || (!format.quantized() && !slice.format.quantized());
}

}  // namespace ferrule
