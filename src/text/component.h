#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/json.h"
#include "text/regex.h"

namespace ferrule::text {

// Where a piece lies in the text, which decides whether it gets a leading space.
enum class Place : uint8_t {
  Start,         // at the very start
  Inside,        // after an added token or another piece
  Continuation,  // at the start of a text that carries on from one encoded earlier
};

// One object in tokenizer.json, such as a normalizer. Reading a field that is missing or has the wrong type
// throws InputError that names both. It refers to the JSON, which must outlive it.
class Component {
 public:
  Component(const Json& json, std::string role);
  // The steps of the component `role` of `parent`, with Sequences, which list theirs under `list_key`, flattened.
  static std::vector<Component> steps(const Json& parent, const char* role, const char* list_key);

  const Json& json() const { return *json_; }
  std::string type() const { return text("type"); }
  // Present and not null.
  bool has(const char* key) const;
  Component child(const char* key) const;
  const Json& list(const char* key) const;
  std::string text(const char* key) const;
  std::string text(const char* key, std::string_view fallback) const;
  bool flag(const char* key, bool fallback) const;
  int64_t integer(const char* key) const;
  // The field "pattern", which is a string or a regular expression.
  Regex pattern() const;

  // "the normalizer 'Precompiled' is not supported", with `detail` after the name.
  InputError unsupported(std::string_view detail = {}) const;

 private:
  InputError bad_field(const char* key, const char* expected) const;

  const Json* json_;
  std::string role_;
};

}  // namespace ferrule::text
