// The part of ModelSource that joins an adapter to its model.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/quantize.h"
#include "placement/model_source.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

// Gives float32 rows any format.
RowReader from_floats(std::function<void(int64_t first_row, int64_t rows, float* target)> read) {
  return [read = std::move(read)](int64_t first_row, const WeightMatrix& target) {
    std::vector<float> values(static_cast<size_t>(target.rows() * target.cols));
    read(first_row, target.rows(), values.data());
    encode_rows(values.data(), target);
  };
}

void check_token_rows(const StoredAdapter& adapter, const TableChoice& table, const Model& model) {
  if (table.tokens.empty()) return;
  const std::string origin = "the adapter in " + adapter.folder().string();
  if (const int32_t highest = std::ranges::max(table.tokens); highest >= model.vocab_size()) {
    throw InputError("{} is inconsistent: it has a row for the token {}, but an embedding of {} tokens", origin,
                     highest, model.vocab_size());
  }
  const auto rows = adapter.saved().token_rows.find(table.module);
  if (rows == adapter.saved().token_rows.end())
    throw InputError("{} lacks the tensor {}; it is incomplete, or for another model", origin, table.rows_name);
  if (rows->second->shape[1] != model.hidden_size()) {
    throw InputError("{}: the tensor {} has shape {}, but this model's rows have {} values; it is for another model",
                     origin, table.rows_name, shape_text(rows->second->shape), model.hidden_size());
  }
}

}  // namespace

Precision Precision::as_trained(const std::optional<AdapterRecord>& record, bool checkpoint_is_quantized) const {
  if (!quantize.empty() || !record || !record->applies_quantization(checkpoint_is_quantized)) return *this;
  return {dtype, record->quantize, record->layers_only};
}

std::vector<StoredAdapter::Projection> projections_of(const Model& model) {
  std::vector<StoredAdapter::Projection> projections;
  for (const Linear& linear : model.linears()) {
    for (const auto& [module, outputs] : linear.projections())
      projections.push_back({module, linear.inputs(), outputs});
  }
  for (const Experts& experts : model.experts()) {
    for (const Experts::Projection& projection : experts.projections())
      projections.push_back({projection.module, projection.inputs, projection.outputs, experts.count()});
  }
  projections.push_back({kEmbeddingModule, model.vocab_size(), model.hidden_size()});
  projections.push_back({kHeadModule, model.hidden_size(), model.vocab_size()});
  return projections;
}

void ModelSource::replace_weights() {
  const StoredAdapter& adapter = *stored_adapter_;
  replaced_ = {adapter, *model_};
  if (replaced_.vocab_size != model_->vocab_size() || replaced_.tied != base_is_tied_) {
    Json changed = config_.json();
    changed["vocab_size"] = replaced_.vocab_size;
    changed["tie_word_embeddings"] = replaced_.tied;
    config_ = {changed, config_.origin()};
    declare_model(model_->has_head());
  }
  adapter.check_fits(projections_of(*model_));
  for (const Parameter& parameter : model_->parameters()) {
    for (const Parameter::Slice& slice : parameter.slices) {
      const ReplacedWeights::Replacement* replacement = replaced_.find(slice.name);
      if (replacement == nullptr) continue;
      replacements_[slice.name] =
          StoredRows::open(adapter.files(), Json::object(), replacement->tensor->name, parameter.shape_of(slice),
                           "the adapter in " + adapter.folder().string());
    }
  }
  if (replaced_.tied && replacements_.contains(Model::kEmbeddingName))
    replacements_[Model::kHeadName] = replacements_.at(Model::kEmbeddingName);

  const TableChoices tables = choose_tables(adapter.config(), [](const std::string&) { return std::nullopt; });
  check_token_rows(adapter, tables.embedding, *model_);
  if (!tables.shares_rows) check_token_rows(adapter, tables.head, *model_);
}

void ModelSource::add_stored_adapter(const AdapterConfig& config) {
  const auto choose = [&](const std::string& name) -> std::optional<LoraShape> {
    const StoredAdapter::Module* module = stored_adapter_->find(name);
    if (module == nullptr) return std::nullopt;
    return LoraShape{module->rank, static_cast<float>(module->scale)};
  };
  add_adapter(config, choose);
}

void ModelSource::create_adapter(const AdapterConfig& config) {
  const auto choose = [&](const std::string& module) -> std::optional<LoraShape> {
    if (!config.targets(module)) return {};
    return LoraShape{config.rank, static_cast<float>(config.scale_for(module, config.rank))};
  };
  add_adapter(config, choose);
}

TableChoices ModelSource::choose_tables(const AdapterConfig& config, const LoraChoice& choose) const {
  const auto table = [&](const char* module, const std::vector<int32_t>& tokens) {
    return TableChoice{module, token_rows_name(module), tokens, choose(module)};
  };
  TableChoices tables{table(kEmbeddingModule, config.embedding_tokens), table(kHeadModule, config.head_tokens)};
  tables.shares_rows = base_is_tied_ && config.ties_token_rows();
  tables.shares_lora = base_is_tied_ && config.ties_tables && tables.embedding.lora;
  return tables;
}

void ModelSource::add_adapter(const AdapterConfig& config, const LoraChoice& choose) {
  adapter_ = config;
  model_->add_adapter(choose, static_cast<float>(config.dropout), choose_tables(config, choose));
  for (Parameter& parameter : model_->parameters()) {
    for (Parameter::Slice& slice : parameter.slices) {
      if (parameter.is_adapter()) slice.format = {.dtype = dtype_};
    }
  }
}

RowReader ModelSource::adapter_reader(const Parameter& parameter, const Parameter::Slice& slice) const {
  if (parameter.role != Role::TokenRows) {
    const auto read = parameter.role == Role::LoraA   ? &StoredAdapter::read_a_rows
                      : parameter.role == Role::LoraB ? &StoredAdapter::read_b_rows
                                                      : &StoredAdapter::read_a_columns;
    return from_floats(std::bind_front(
        read, stored_adapter_, stored_adapter_->find(slice.adapted)->for_model(parameter.expert_layout.interleaved)));
  }
  if (stored_adapter_ && stored_adapter_->saved().token_rows.contains(slice.adapted)) {
    return from_floats(
        [rows = stored_adapter_->saved().token_rows.at(slice.adapted)](int64_t first, int64_t count, float* target) {
          rows->read(first * rows->shape[1], count * rows->shape[1], target, DType::F32);
        });
  }
  // New token rows start as the table has them.
  const TableChoices& tables = model_->table_adapters().choices();
  const StoredRows* table = stored_rows(slice.adapted + ".weight");
  if (table == nullptr) throw InputError("token rows cannot be trained on random weights; leave out --random-weights");
  return [table, &tokens = (slice.adapted == kHeadModule ? tables.head : tables.embedding).tokens](
             int64_t first_row, const WeightMatrix& target) {
    for (int64_t row = 0; row < target.rows(); ++row) table->read(tokens[first_row + row], target.row_range(row, 1));
  };
}

}  // namespace ferrule
