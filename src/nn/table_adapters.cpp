#include "nn/table_adapters.h"

#include <utility>

namespace ferrule {
namespace {

using Role = Parameter::Role;

Weight weight_of(const Parameter* parameter) { return parameter != nullptr ? parameter->weight : Weight{}; }

const Parameter* declare_constant(Parameters& parameters, const char* name, std::vector<float> values) {
  const int64_t size = std::ssize(values);
  return &parameters.emplace_back(
      Parameter{.role = Role::Constant, .slices = {{name, size}}, .constant = std::move(values)});
}

}  // namespace

TableAdapters::TableAdapters(Parameters& parameters, TableChoices choices, int64_t vocab_size, int64_t hidden_size,
                             float dropout)
    : choices_(std::move(choices)), dropout_(dropout) {
  const auto declare = [&](const TableChoice& table, Role role, const std::string& name, int64_t rows, int64_t width) {
    return &parameters.emplace_back(
        Parameter{.role = role, .slices = {{name, rows, {}, table.module}}, .width = width});
  };
  const auto declare_rows = [&](const TableChoice& table) {
    return table.tokens.empty()
               ? nullptr
               : declare(table, Role::TokenRows, table.rows_name, std::ssize(table.tokens), hidden_size);
  };
  const TableChoice& embedding = choices_.embedding;
  embedding_.rows = declare_rows(embedding);
  if (embedding_.rows != nullptr) {
    std::vector<float> places(static_cast<size_t>(vocab_size));
    std::vector<float> numbers;
    for (const int32_t token : embedding.tokens)
      places.at(token) = numbers.emplace_back(static_cast<float>(numbers.size() + 1));
    places_ = declare_constant(parameters, "token_rows.places", std::move(places));
    numbers_ = declare_constant(parameters, "token_rows.numbers", std::move(numbers));
  }
  if (embedding.lora) {
    const std::string prefix = "base_model.model." + embedding.module + ".lora_embedding_";
    embedding_.by_token = declare(embedding, Role::LoraColumns, prefix + 'A', vocab_size, embedding.lora->rank);
    embedding_.basis = declare(embedding, Role::LoraB, prefix + 'B', hidden_size, embedding.lora->rank);
  }

  TableChoice& head = choices_.head;
  if (choices_.shares_rows) head.tokens = embedding.tokens;
  head_.rows = choices_.shares_rows ? embedding_.rows : declare_rows(head);
  if (choices_.shares_lora) {
    head.lora = embedding.lora;
    head_.by_token = embedding_.by_token;
    head_.basis = embedding_.basis;
  } else if (head.lora) {
    head_.by_token = declare(head, Role::LoraB, lora_b_name(head.module), vocab_size, head.lora->rank);
    head_.basis = declare(head, Role::LoraA, lora_a_name(head.module), head.lora->rank, hidden_size);
  }
}

ops::TableAdapter TableAdapters::embedding() const {
  const Tensor places = weight_of(places_).value;
  return {.tokens = choices_.embedding.tokens,
          .rows = weight_of(embedding_.rows),
          .places = places.reshaped(places.cols, 1),
          .numbers = weight_of(numbers_).value,
          .by_token = weight_of(embedding_.by_token),
          .basis = weight_of(embedding_.basis),
          .basis_is_transposed = true,
          .scale = choices_.embedding.lora.value_or(LoraShape{}).scale};
}

ops::TableAdapter TableAdapters::head() const {
  return {.tokens = choices_.head.tokens,
          .rows = weight_of(head_.rows),
          .by_token = weight_of(head_.by_token),
          .basis = weight_of(head_.basis),
          .basis_is_transposed = choices_.shares_lora,
          .scale = choices_.head.lora.value_or(LoraShape{}).scale,
          .dropout = dropout_};
}

}  // namespace ferrule
