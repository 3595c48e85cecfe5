#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "core/json.h"
#include "text/unicode.h"

namespace ferrule::testing {

constexpr int32_t kBos = 258;
constexpr int32_t kEos = 259;
constexpr int32_t kEndOfTurn = 260;

// A tokenizer.json in which each byte's id is its value, "ab" is 256 and "abc" is 257. <s> starts a text.
inline Json tiny_tokenizer_file() {
  Json file = Json::parse(R"({
    "added_tokens": [{"id": 258, "content": "<s>"}, {"id": 259, "content": "</s>"}, {"id": 260, "content": "<end>"}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "post_processor": {"type": "TemplateProcessing",
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
                       "special_tokens": {"<s>": {"ids": [258]}}},
    "decoder": {"type": "ByteLevel"},
    "model": {"type": "BPE", "vocab": {"ab": 256, "abc": 257}, "merges": [["a", "b"], "ab c"]}
  })");
  for (int byte = 0; byte < 256; ++byte) {
    file["model"]["vocab"][text::spell_bytes(std::string(1, static_cast<char>(byte)))] = byte;
  }
  return file;
}

}  // namespace ferrule::testing
