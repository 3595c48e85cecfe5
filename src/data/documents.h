#pragma once

#include <functional>
#include <span>
#include <string>

#include "data/dataset.h"

namespace ferrule::data {

inline TextUnit corpus_unit(const DataOptions& options) { return options.text_unit.value_or(TextUnit::Document); }

// Hands on the texts of a corpus, some megabytes at a time, and leaves out blank ones. Returns how many bad records
// options.skip_bad_records left out.
size_t for_each_text(const DataSource& source, const DataOptions& options,
                     const std::function<void(std::span<const std::string> texts)>& take);

}  // namespace ferrule::data
