#include "convert/source.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/expert_names.h"
#include "core/quantize.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

// Each head's rows are the transpose of its `keys`, and then its `values`.
SourceTensor joined(const SourceTensor& keys, const SourceTensor& values, DType dtype) {
  const int64_t latent = values.cols();
  const int64_t plain = keys.cols();
  const int64_t head_rows = plain + values.matrix_rows();
  const auto read = [=](int64_t first_row, const WeightMatrix& target) {
    std::vector<float> transposed(static_cast<size_t>(latent * plain));
    std::vector<float> row_values(static_cast<size_t>(latent));
    for (int64_t row = 0; row < target.rows(); ++row) {
      const int64_t head = (first_row + row) / head_rows;
      const int64_t own = (first_row + row) % head_rows;
      if (own >= plain) {
        values.read(head * values.matrix_rows() + own - plain, float_rows(row_values, latent));
      } else {
        if (row == 0 || own == 0) keys.read(head * latent, float_rows(transposed, plain));
        for (int64_t col = 0; col < latent; ++col) row_values[col] = transposed[col * plain + own];
      }
      encode_rows(row_values.data(), target.row_range(row, 1));
    }
  };
  const std::string module = keys.module();
  return {module.substr(0, module.rfind('.')) + ".kv_b_proj.weight",
          {keys.matrices() * head_rows, latent},
          Role::Matrix,
          {.dtype = dtype},
          read};
}

RowReader through_quantization(RowReader read, const WeightFormat& format) {
  return [read = std::move(read), format](int64_t first_row, const WeightMatrix& target) {
    Planes planes;
    const WeightMatrix quantized = allocate_in(planes, format, target.rows(), target.cols);
    read(first_row, quantized);
    std::vector<float> values(static_cast<size_t>(target.rows() * target.cols));
    decode_rows(quantized, values.data());
    encode_rows(values.data(), target);
  };
}

void replace_rows(SourceTensor& table, const std::vector<int32_t>& tokens, const StoredTensor& rows) {
  const int64_t cols = table.cols();
  if (!table.restore) {
    table.restore = [read = table.read, cols](int64_t first_row, std::vector<float>& values) {
      read(first_row, float_rows(values, cols));
    };
  }
  table.read = [read = table.read, &tokens, &rows, cols](int64_t first_row, const WeightMatrix& target) {
    std::vector<float> values(static_cast<size_t>(target.rows() * cols));
    read(first_row, float_rows(values, cols));
    for (int64_t place = 0; place < std::ssize(tokens); ++place) {
      const int64_t row = tokens[place] - first_row;
      if (row >= 0 && row < target.rows()) rows.read(place * cols, cols, &values[row * cols], DType::F32);
    }
    encode_rows(values.data(), target);
  };
}

}  // namespace

WeightMatrix float_rows(std::vector<float>& values, int64_t cols) {
  return unquantized({reinterpret_cast<std::byte*>(values.data()), DType::F32, std::ssize(values) / cols, cols, cols});
}

ConvertSource::ConvertSource(std::filesystem::path folder, std::optional<TensorFiles> weights, uint64_t seed,
                             std::shared_ptr<const StoredAdapter> adapter, const Precision& precision)
    : folder_(std::move(folder)),
      source_(Config::read(folder_ / "config.json"), std::move(weights), precision, seed, std::move(adapter)),
      config_(source_.config()) {
  for (const Parameter& parameter : source_.model().parameters()) {
    if (parameter.role == Role::Constant) continue;
    for (const Parameter::Slice& slice : parameter.slices) tensors_.push_back(describe(parameter, slice));
  }
  if (source_.stored_adapter() == nullptr) return;
  source_.add_stored_adapter(source_.stored_adapter()->config());
  adapt_projections();
  adapt_tables();
}

SourceTensor ConvertSource::describe(const Parameter& parameter, const Parameter::Slice& slice) const {
  SourceTensor tensor{slice.name,
                      parameter.role == Role::Convolution ? std::vector{slice.size} : parameter.shape_of(slice),
                      parameter.role,
                      source_.stored_format(slice),
                      source_.reader(parameter, slice),
                      &parameter,
                      &slice};
  if (slice.format.quantized() && name_of(slice.format) != name_of(tensor.format)) {
    tensor.read = through_quantization(tensor.read, slice.format);
    tensor.format = {.dtype = dtype()};
  }
  const ReplacedWeights::Replacement* replacement = source_.replaced().find(slice.name);
  if (replacement == nullptr) return tensor;
  tensor.format = {.dtype = dtype()};
  if (const StoredRows* base = source_.base_rows(slice.name); base != nullptr && replacement->trained) {
    tensor.restore = [base, cols = tensor.cols()](int64_t first_row, std::vector<float>& values) {
      const WeightMatrix rows = float_rows(values, cols);
      const int64_t known = std::min(rows.rows(), base->matrices().front().rows - first_row);
      if (known > 0) base->read(first_row, rows.row_range(0, known));
    };
  }
  return tensor;
}

void ConvertSource::adapt_projections() {
  if (std::ranges::any_of(adapter()->modules(), is_latent_expansion, &StoredAdapter::Module::name))
    join_latent_halves();
  for (SourceTensor& tensor : tensors_) {
    if (!tensor.is_matrix() || tensor.role == Role::Bias) continue;
    if (tensor.role == Role::Experts) {
      tensor.update = adapter()->find(tensor.parameter->expert_layout.fused);
    } else {
      const std::string& name = tensor.slice != nullptr ? tensor.slice->transformers_name() : tensor.name;
      tensor.update = adapter()->find(name.substr(0, name.rfind('.')));
    }
  }
}

void ConvertSource::adapt_tables() {
  const TableChoices& tables = source_.model().table_adapters().choices();
  const bool same_rows = tables.shares_rows || (tables.embedding.tokens.empty() && tables.head.tokens.empty());
  const bool same_lora = tables.shares_lora || (!tables.embedding.lora && !tables.head.lora);
  if (source_.model().head_is_tied() && !(same_rows && same_lora)) {
    SourceTensor head = tensors_.front();
    head.name = Model::kHeadName;
    head.role = Role::Matrix;
    tensors_.insert(tensors_.begin() + 1, std::move(head));
    Json untied = config_.json();
    untied["tie_word_embeddings"] = false;
    config_ = {untied, config_.origin()};
  }
  for (SourceTensor& tensor : tensors_) {
    if (!is_table(tensor.module())) continue;
    const TableChoice& own = tensor.module() == kHeadModule ? tables.head : tables.embedding;
    tensor.update = adapter()->find(tables.shares_lora ? kEmbeddingModule : own.module);
    if (!own.tokens.empty())
      replace_rows(tensor, own.tokens,
                   *adapter()->saved().token_rows.at(tables.shares_rows ? kEmbeddingModule : own.module));
  }
}

void ConvertSource::fold_norm_offsets() {
  for (SourceTensor& tensor : tensors_) {
    const float offset = tensor.parameter != nullptr ? tensor.parameter->offset : 0;
    if (offset == 0) continue;
    tensor.read = [read = tensor.read, offset](int64_t first_row, const WeightMatrix& target) {
      std::vector<float> values(static_cast<size_t>(target.cols));
      read(first_row, float_rows(values, target.cols));
      for (float& value : values) value += offset;
      encode_rows(values.data(), target);
    };
    if (!tensor.restore) continue;
    tensor.restore = [restore = tensor.restore, offset](int64_t first_row, std::vector<float>& values) {
      restore(first_row, values);
      for (float& value : values) value += offset;
    };
  }
}

void ConvertSource::join_latent_halves() {
  for (auto tensor = tensors_.begin(); tensor != tensors_.end(); ++tensor) {
    if (!tensor->name.ends_with(".embed_q.weight")) continue;
    *tensor = joined(*tensor, *std::next(tensor), dtype());
    tensors_.erase(std::next(tensor));
  }
}

}  // namespace ferrule
