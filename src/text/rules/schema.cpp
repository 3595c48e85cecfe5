#include "text/rules/schema.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

constexpr size_t kMaxProperties = 512;
constexpr size_t kMaxVariants = 1024;

// Each with the types that it concerns. Keywords that no draft defines are annotations.
constexpr std::array<std::pair<std::string_view, Types>, 13> kUnsupported = {{{"not", kAnyType},
                                                                              {"if", kAnyType},
                                                                              {"$dynamicRef", kAnyType},
                                                                              {"$recursiveRef", kAnyType},
                                                                              {"multipleOf", kNumber},
                                                                              {"uniqueItems", kArray},
                                                                              {"contains", kArray},
                                                                              {"unevaluatedItems", kArray},
                                                                              {"patternProperties", kObject},
                                                                              {"dependencies", kObject},
                                                                              {"dependentRequired", kObject},
                                                                              {"dependentSchemas", kObject},
                                                                              {"unevaluatedProperties", kObject}}};

void refuse_unsupported(const Variant& variant) {
  for (const Json* part : variant.parts) {
    for (const auto& [keyword, types] : kUnsupported) {
      const Json* value = member(*part, keyword);
      if (!value || (types & variant.types) == 0) continue;
      if (keyword == "uniqueItems" && (*value == false || variant.item_count.most <= 1)) continue;
      if (keyword == "multipleOf" && *value == 1 && (variant.types & kFraction) == 0) continue;
      if (keyword.starts_with("unevaluated") && *value == true) continue;
      throw InputError("the schema keyword '{}' cannot be enforced; remove it", keyword);
    }
  }
}

const Json* keyword(const Json& schema, std::string_view name, Types types, std::string_view expected) {
  const Json* value = member(schema, name);
  if (value && (type_of(*value) & types) == 0) throw InputError("the schema keyword '{}' must be {}", name, expected);
  return value;
}

void narrow_count(const Json& schema, std::string_view least, std::string_view most, Count& count) {
  for (const std::string_view name : {least, most}) {
    const Json* value = keyword(schema, name, kInteger, "a whole number");
    if (!value) continue;
    if (*value < 0) throw InputError("the schema keyword '{}' must not be negative", name);
    const auto bound = static_cast<int64_t>(std::min<double>(value->get<double>(), kUnbounded));
    count = name == least ? Count{std::max(count.least, bound), count.most}
                          : Count{count.least, std::min(count.most, bound)};
  }
}

void narrow_range(const Json& schema, NumberRange& range) {
  for (const bool lower : {true, false}) {
    const auto narrow = lower ? &NumberRange::at_least : &NumberRange::at_most;
    const Json* closed = keyword(schema, lower ? "minimum" : "maximum", kNumber, "a number");
    const Json* open = keyword(schema, lower ? "exclusiveMinimum" : "exclusiveMaximum", kNumber | kBoolean, "a number");
    if (closed) (range.*narrow)(*closed, open && *open == true);  // as draft 4 has it
    if (open && open->is_number()) (range.*narrow)(*open, true);
  }
}

const Json* tuple_of(const Json& schema) {
  const Json* items = member(schema, "items");
  return items && items->is_array() ? items : keyword(schema, "prefixItems", kArray, "a list");
}

bool has_any(const Json& schema, std::initializer_list<std::string_view> names) {
  return std::ranges::any_of(names, [&](std::string_view name) { return member(schema, name) != nullptr; });
}

// False only if the value is surely not valid.
bool may_admit(const Variant& variant, const Json& value) {
  if ((variant.types & type_of(value)) == 0) return false;
  if (value.is_number()) return variant.range.contains(value);
  if (value.is_string()) return variant.length.contains(count_characters(value.get_ref<const std::string&>()));
  return true;
}

class Expander {
 public:
  Expander(const Json& root, Rules& rules) : root_(root), rules_(rules) {}

  std::vector<Variant> expand(const Schemas& schemas) {
    std::vector<Variant> variants(1);
    for (const Json* schema : schemas) apply(*schema, variants, 0);
    for (Variant& variant : variants) {
      if (variant.values || variant.pattern) variant.format = {};
      if (!variant.values) continue;
      std::erase_if(*variant.values, [&](const Json* value) { return !may_admit(variant, *value); });
      variant.types = 0;
      for (const Json* value : *variant.values) variant.types |= type_of(*value);
    }
    std::erase_if(variants, [](const Variant& variant) { return variant.types == 0; });
    return variants;
  }

  // Whether nothing that is written for `mine` is valid for `other`, as far as is plain to see.
  bool excludes(const Variant& mine, const Variant& other, int depth) {
    rules_.spend(1);
    const Types shared = mine.types & other.types;
    if (shared == 0) return true;
    if (mine.values || other.values) {
      const Variant& listed = mine.values ? mine : other;
      const Variant& judge = mine.values ? other : mine;
      return std::ranges::none_of(*listed.values, [&](const Json* value) {
        return may_admit(judge, *value) && (!judge.values || is_among(*value, *judge.values));
      });
    }
    if (shared != kObject || depth == 0) return false;
    const std::vector<Property> written = mine.properties();
    const std::vector<Property> wanted = other.properties();
    rules_.spend((written.size() + 1) * (wanted.size() + 1));
    const auto is_never_written = [&](const Property& property) {
      return property.required && std::ranges::find(written, property.name, &Property::name) == written.end();
    };
    if (!mine.has_further_properties() && std::ranges::any_of(wanted, is_never_written)) return true;
    return std::ranges::any_of(written, [&](const Property& property) {
      return property.required &&
             excludes(mine.of_property(property.name), other.of_property(property.name), depth - 1);
    });
  }

 private:
  bool excludes(const Schemas& mine, const Schemas& others, int depth) {
    const std::vector<Variant> rivals = expand(others);
    return std::ranges::all_of(expand(mine), [&](const Variant& variant) {
      return std::ranges::all_of(rivals, [&](const Variant& rival) { return excludes(variant, rival, depth); });
    });
  }

  bool is_among(const Json& value, const std::vector<const Json*>& values) {
    rules_.spend(values.size() * (1 + value.size()));
    return std::ranges::any_of(values, [&](const Json* listed) { return *listed == value; });
  }

  void apply(const Json& schema, std::vector<Variant>& variants, int depth) {
    if (depth > kMaxNesting) {
      throw InputError("a schema refers to itself with no object or array between, or nests over {} levels",
                       kMaxNesting);
    }
    if (!schema.is_object() && !schema.is_boolean()) {
      throw InputError("a schema must be an object, true or false, not {}", schema.type_name());
    }
    const Json* negated = member(schema, "not");
    if (schema == false || (negated && (*negated == true || *negated == Json::object()))) variants.clear();
    rules_.spend((8 + schema.size()) * (variants.size() + 1));
    if (!schema.is_object() || variants.empty()) return;

    for (Variant& variant : variants) narrow(schema, variant);
    std::erase_if(variants, [](const Variant& variant) { return variant.types == 0; });
    if (const Json* reference = keyword(schema, "$ref", kString, "a string")) {
      const Json* target = resolve_reference(root_, *reference);
      if (!target) throw InputError("the '$ref' {} does not lead to a place in the same schema", json_text(*reference));
      apply(*target, variants, depth + 1);
    }
    if (const Json* parts = keyword(schema, "allOf", kArray, "a list")) {
      for (const Json& part : *parts) apply(part, variants, depth + 1);
    }
    if (const Json* branches = keyword(schema, "anyOf", kArray, "a list")) split(*branches, false, variants, depth);
    if (const Json* branches = keyword(schema, "oneOf", kArray, "a list")) split(*branches, true, variants, depth);
  }

  void split(const Json& branches, bool exclusive, std::vector<Variant>& variants, int depth) {
    std::vector<Variant> all;
    for (const Json& branch : branches) {
      for (const Variant& variant : variants)
        rules_.spend(variant.parts.size() + (variant.values ? variant.values->size() : 0));
      std::vector<Variant> taken = variants;
      apply(branch, taken, depth + 1);
      for (Variant& variant : taken) {
        if (exclusive) variant.exclusive_choices.emplace_back(&branches, &branch);
        all.push_back(std::move(variant));
      }
      if (all.size() > kMaxVariants) {
        throw InputError("'anyOf' and 'oneOf' give one value over {} alternatives; simplify the schema", kMaxVariants);
      }
    }
    variants = std::move(all);
  }

  void narrow(const Json& schema, Variant& variant) {
    variant.parts.push_back(&schema);
    if (const Json* names = keyword(schema, "type", kString | kArray, "a name or a list of names")) {
      rules_.spend(names->size());
      for (const Json& name : *names) {
        if (named_types(name) == 0) throw InputError("{} is not a 'type' of JSON Schema", json_text(name));
      }
      variant.types &= named_types(*names);
    }
    if (const Json* value = member(schema, "const")) narrow_values({value}, variant);
    if (const Json* list = keyword(schema, "enum", kArray, "a list")) {
      std::vector<const Json*> values;
      for (const Json& value : *list) values.push_back(&value);
      narrow_values(std::move(values), variant);
    }
    if (const Json* pattern = keyword(schema, "pattern", kString, "a string")) {
      const std::string_view text = pattern->get_ref<const std::string&>();
      if (variant.pattern.value_or(text) != text)
        throw InputError("more than one 'pattern' cannot be enforced on a string");
      variant.pattern = text;
    }
    if (const Json* format = member(schema, "format"); format && format->is_string() && variant.format.empty())
      variant.format = find_string_format(format->get_ref<const std::string&>());
    narrow_range(schema, variant.range);
    narrow_count(schema, "minLength", "maxLength", variant.length);
    narrow_count(schema, "minItems", "maxItems", variant.item_count);
    narrow_count(schema, "minProperties", "maxProperties", variant.property_count);
    variant.describes_items |= has_any(schema, {"items", "prefixItems", "minItems", "maxItems"});
    variant.describes_properties |= has_any(
        schema, {"properties", "required", "additionalProperties", "propertyNames", "minProperties", "maxProperties"});
  }

  void narrow_values(std::vector<const Json*> values, Variant& variant) {
    rules_.spend(values.size());
    if (variant.values) std::erase_if(values, [&](const Json* value) { return !is_among(*value, *variant.values); });
    if (values.empty()) variant.types = 0;
    variant.values = std::move(values);
  }

  const Json& root_;
  Rules& rules_;
};

bool are_rivals(const Variant& one, const Variant& other) {
  return std::ranges::any_of(one.exclusive_choices, [&](const auto& mine) {
    return std::ranges::any_of(other.exclusive_choices,
                               [&](const auto& theirs) { return mine.first == theirs.first && mine != theirs; });
  });
}

}  // namespace

std::vector<Property> Variant::properties() const {
  std::vector<Property> list;
  const auto add = [&](std::string_view name) -> Property& {
    const auto found = std::ranges::find(list, name, &Property::name);
    if (found != list.end()) return *found;
    if (list.size() == kMaxProperties)
      throw InputError("an object of the schema has over {} properties", kMaxProperties);
    return list.emplace_back(Property{name});
  };
  for (const Json* part : parts) {
    const Json* declared = keyword(*part, "properties", kObject, "an object");
    if (!declared) continue;
    for (auto entry = declared->begin(); entry != declared->end(); ++entry) add(entry.key());
  }
  for (const Json* part : parts) {
    const Json* required = keyword(*part, "required", kArray, "a list of names");
    if (!required) continue;
    for (const Json& name : *required) {
      if (!name.is_string()) throw InputError("the schema keyword 'required' must be a list of names");
      add(name.get_ref<const std::string&>()).required = true;
    }
  }
  return list;
}

bool Variant::has_further_properties() const {
  const Schemas further = of_property(std::nullopt);
  if (std::ranges::any_of(further, [](const Json* schema) { return *schema == false; })) return false;
  return !further.empty() || std::ranges::none_of(parts, [](const Json* part) { return part->contains("properties"); });
}

Schemas Variant::of_property(std::optional<std::string_view> name) const {
  Schemas schemas;
  for (const Json* part : parts) {
    const Json* declared = member(*part, "properties");
    const Json* schema = declared && name ? member(*declared, *name) : nullptr;
    if (!schema) schema = member(*part, "additionalProperties");
    if (schema) schemas.push_back(schema);
  }
  return schemas;
}

Schemas Variant::of_property_names() const {
  Schemas schemas;
  for (const Json* part : parts) {
    if (const Json* schema = member(*part, "propertyNames")) schemas.push_back(schema);
  }
  return schemas;
}

size_t Variant::tuple_length() const {
  size_t longest = 0;
  for (const Json* part : parts) {
    if (const Json* tuple = tuple_of(*part)) longest = std::max(longest, tuple->size());
  }
  if (longest > kMaxProperties) throw InputError("'prefixItems' has over {} entries", kMaxProperties);
  return longest;
}

Schemas Variant::of_item(size_t index) const {
  Schemas schemas;
  for (const Json* part : parts) {
    const Json* tuple = tuple_of(*part);
    const Json* schema = member(*part, tuple && tuple == member(*part, "items") ? "additionalItems" : "items");
    if (tuple && index < tuple->size()) schema = &(*tuple)[index];
    if (schema) schemas.push_back(schema);
  }
  return schemas;
}

Json loosened(const Json& schema, bool further) {
  if (!schema.is_structured()) return schema;
  Json loose(schema.type());
  if (schema.is_array()) {
    for (const Json& item : schema) loose.push_back(loosened(item, further));
    return loose;
  }
  const auto is_one_of = [](std::string_view name, std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, name) > 0;
  };
  for (const auto& [name, value] : schema.items()) {
    const bool is_unsupported = std::ranges::count(kUnsupported, name, &std::pair<std::string_view, Types>::first) > 0;
    const bool is_doubtful = is_one_of(name, {"pattern", "format", "propertyNames", "minProperties", "maxProperties"});
    if (is_unsupported || (further && is_doubtful)) continue;
    if (is_one_of(name, {"properties", "$defs", "definitions"}) && value.is_object()) {
      Json& named = loose[name] = Json::object();
      for (const auto& [key, part] : value.items())
        named.get_ref<Json::object_t&>().emplace_back(key, loosened(part, further));
    } else if (is_one_of(name, {"enum", "const", "default", "examples"})) {
      loose[name] = value;
    } else if (name != "oneOf" || !schema.contains("anyOf")) {
      loose[name == "oneOf" ? "anyOf" : name] = loosened(value, further);
    }
  }
  if (schema.contains("patternProperties")) loose["additionalProperties"] = true;
  return loose;
}

std::vector<Variant> variants_of(const Schemas& schemas, const Json& root, Rules& rules) {
  Expander expander(root, rules);
  std::vector<Variant> variants = expander.expand(schemas);
  for (const Variant& variant : variants) {
    refuse_unsupported(variant);
    const Types unchecked = (variant.pattern ? kString : 0) | (variant.describes_items ? kArray : 0) |
                            (variant.describes_properties ? kObject : 0);
    if (variant.values && (variant.types & unchecked) != 0) {
      throw InputError(
          "'enum' and 'const' cannot be enforced beside 'pattern', 'items' or 'properties'; keep one of them");
    }
    for (const Variant& other : variants) {
      rules.spend(variant.exclusive_choices.size() * other.exclusive_choices.size());
      if (are_rivals(variant, other) && !expander.excludes(variant, other, 2)) {
        throw InputError(
            "a 'oneOf' whose branches may overlap cannot be enforced; use 'anyOf', or give each branch "
            "a required property with a 'const' of its own");
      }
    }
  }
  return variants;
}

}  // namespace ferrule::text
