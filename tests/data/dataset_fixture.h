#pragma once

#include <gtest/gtest.h>

#include "core/error.h"
#include "core/files.h"
#include "data/dataset.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"
#include "text/tiny_tokenizer.h"

namespace ferrule::testing {

class DatasetTest : public ::testing::Test {
 protected:
  static constexpr std::string_view kTemplate =
      "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>\n{% endfor %}{{ 'a:' if add_generation_prompt }}";

  DatasetTest() {
    write_json_file(folder / "tokenizer.json", tiny_tokenizer_file());
    write_file(folder / "tokenizer_config.json", R"({"eos_token": "</s>"})");
    text = ModelText::load({.model = folder.path()});
  }

  void use_template(std::string_view source = kTemplate, bool allow_special_tokens = false) {
    write_file(folder / "chat_template.jinja", source);
    text = ModelText::load({.model = folder.path(), .allow_special_tokens = allow_special_tokens});
  }

  Dataset load(std::string_view contents) const {
    os::File(folder / "data.jsonl", os::File::Mode::Replace).write(contents);
    return load_dataset(DataSource::of_file(folder / "data.jsonl"), text, options);
  }

  // The first record, with brackets around the trained tokens and a bar between sequences.
  std::string shown(std::string_view contents) const {
    const Dataset dataset = load(contents);
    std::string all;
    for (const Sequence& sequence : dataset.records[0].sequences) {
      if (!all.empty()) all += '|';
      for (size_t at = 0; at < sequence.ids.size(); ++at) {
        const bool trained = sequence.trained.at(at) != 0;
        if (trained != (at > 0 && sequence.trained[at - 1] != 0)) all += trained ? '[' : ']';
        all += text.tokenizer->decode({&sequence.ids[at], 1});
      }
      if (sequence.trained.back() != 0) all += ']';
    }
    return all;
  }

  ScratchFolder folder;
  ModelText text;
  DataOptions options{.threads = 3};
};

}  // namespace ferrule::testing
