#pragma once

#include <optional>
#include <string>
#include <vector>

#include "nn/linear.h"
#include "ops/table_adapter.h"

namespace ferrule {

// What an adapter does to the embedding or to the head.
struct TableChoice {
  std::string module;
  std::string rows_name;        // of its token rows in the adapter's file
  std::vector<int32_t> tokens;  // whose rows it replaces
  std::optional<LoraShape> lora;
};

struct TableChoices {
  TableChoice embedding, head;
  // With tied weights, the head may use the embedding's in place of its own.
  bool shares_rows = false;
  bool shares_lora = false;
};

// The parameters of those adapters. By default there are none.
class TableAdapters {
 public:
  TableAdapters() = default;
  TableAdapters(Parameters& parameters, TableChoices choices, int64_t vocab_size, int64_t hidden_size, float dropout);

  const TableChoices& choices() const { return choices_; }
  ops::TableAdapter embedding() const;
  ops::TableAdapter head() const;

 private:
  struct Parts {
    const Parameter* rows = nullptr;
    const Parameter* by_token = nullptr;
    const Parameter* basis = nullptr;
  };

  TableChoices choices_;
  Parts embedding_, head_;
  const Parameter* places_ = nullptr;
  const Parameter* numbers_ = nullptr;
  float dropout_ = 0;
};

}  // namespace ferrule
