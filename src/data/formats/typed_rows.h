#pragma once

#include "data/formats/record_sink.h"

namespace ferrule::data {

// Hands on the rows of Parquet and Arrow files, which all have the same fields, as records.
class TypedRows {
 public:
  TypedRows(std::string name, const RecordSink& sink) : name_(std::move(name)), sink_(sink) {}

  // `make` gives the next row, which takes about so many bytes as JSON, or throws InputError without a place.
  void add(size_t bytes, const std::function<Json()>& make);

 private:
  std::string name_;
  const RecordSink& sink_;
  std::vector<std::string> fields_;
  size_t count_ = 0;
};

}  // namespace ferrule::data
