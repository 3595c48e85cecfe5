#include "text/schema_check.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/regex.h"
#include "text/rules/schema.h"
#include "text/unicode.h"

namespace ferrule {
namespace {

using text::Schemas;
using text::Variant;

// Whether they take different branches of a "oneOf".
bool are_rivals(const Variant& one, const Variant& other) {
  return std::ranges::any_of(one.exclusive_choices, [&](const auto& own) {
    return std::ranges::any_of(other.exclusive_choices, [&](const auto& theirs) {
      return own.first == theirs.first && own.second != theirs.second;
    });
  });
}

class Checker {
 public:
  explicit Checker(const Json& root) : root_(root) {}

  bool matches(const Json& value, const Schemas& schemas) const {
    if (schemas.empty()) return true;
    text::Rules budget;
    std::vector<Variant> variants = variants_of(schemas, root_, budget);
    std::erase_if(variants, [&](const Variant& variant) { return !matches(value, variant); });
    return std::ranges::any_of(variants, [&](const Variant& variant) {
      return std::ranges::none_of(variants, [&](const Variant& other) { return are_rivals(variant, other); });
    });
  }

 private:
  bool matches(const Json& value, const Variant& variant) const {
    if ((text::type_of(value) & variant.types) == 0) return false;
    // Unordered, since the order of keys does not count.
    const auto equals = [&](const Json* listed) { return nlohmann::json(*listed) == nlohmann::json(value); };
    if (variant.values && std::ranges::none_of(*variant.values, equals)) return false;
    if (value.is_number()) return variant.range.contains(value);
    if (value.is_string()) return matches_string(value.get_ref<const std::string&>(), variant);
    if (value.is_object()) return matches_object(value, variant);
    if (!value.is_array()) return true;
    size_t index = 0;
    return variant.item_count.contains(std::ssize(value)) &&
           std::ranges::all_of(value, [&](const Json& item) { return matches(item, variant.of_item(index++)); });
  }

  static bool matches_string(const std::string& value, const Variant& variant) {
    return variant.length.contains(static_cast<int64_t>(text::count_characters(value))) &&
           (!variant.pattern || text::Regex::of_user(*variant.pattern).occurs_in(value));
  }

  bool matches_object(const Json& value, const Variant& variant) const {
    const auto is_missing = [&](const text::Property& own) { return own.required && !value.contains(own.name); };
    if (!variant.property_count.contains(std::ssize(value)) || std::ranges::any_of(variant.properties(), is_missing))
      return false;
    for (const auto& [name, member] : value.items()) {
      if (!matches(name, variant.of_property_names()) || !matches(member, variant.of_property(name))) return false;
    }
    return true;
  }

  const Json& root_;
};

}  // namespace

bool matches_schema(const Json& value, const Json& schema) { return Checker(schema).matches(value, Schemas{&schema}); }

}  // namespace ferrule
