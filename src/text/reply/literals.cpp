#include "text/reply/literals.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <vector>

#include "text/json_values.h"
#include "text/reply/probe.h"
#include "text/unicode.h"

namespace ferrule::text {

bool is_bare_key(std::string_view key) {
  const auto is_unsafe = [](char letter) {
    return static_cast<uint8_t>(letter) < ' ' ||
           std::string_view(":=,{}[]()<\"'").find(letter) != std::string_view::npos;
  };
  return !key.empty() && key.size() <= kMaxRun && without_outer_blank(key) == key &&
         std::ranges::none_of(key, is_unsafe);
}

bool sorts_before(std::string_view left, std::string_view right) {
  const auto folded = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::lexicographical_compare(left, right, {}, folded, folded);
}

std::string gemma_key(std::string_view key) { return is_bare_key(key) ? std::string(key) : gemma_literal(key); }

std::string gemma_literal(const Json& value) {
  if (value.is_string()) return std::string(kGemmaQuote) + value.get<std::string>() + std::string(kGemmaQuote);
  if (!value.is_structured()) return json_text(value);
  std::vector<std::pair<std::string_view, const Json*>> entries;
  for (auto item = value.begin(); item != value.end(); ++item)
    entries.emplace_back(value.is_object() ? std::string_view(item.key()) : "", &*item);
  std::ranges::stable_sort(entries, sorts_before, [](const auto& entry) { return entry.first; });
  std::string text;
  for (const auto& [key, item] : entries)
    text += (text.empty() ? "" : ",") + (value.is_object() ? gemma_key(key) + ':' : "") + gemma_literal(*item);
  return value.is_object() ? '{' + text + '}' : '[' + text + ']';
}

std::string python_literal(const Json& value) {
  if (value.is_null()) return "None";
  if (value.is_boolean()) return value == true ? "True" : "False";
  if (!value.is_string()) return spaced_json(value);
  std::string text = value.get<std::string>();
  for (const auto& [plain, escaped] : {std::pair("\\", "\\\\"), {"'", "\\'"}, {"\n", "\\n"}, {"\r", "\\r"}})
    text = replaced(text, plain, escaped);
  return '\'' + text + '\'';
}

}  // namespace ferrule::text
