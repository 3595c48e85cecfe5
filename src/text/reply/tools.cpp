#include "text/reply/tools.h"

#include <functional>
#include <nlohmann/json.hpp>
#include <utility>

namespace ferrule::text {
namespace {

// References may form cycles, or double the work at each level.
constexpr int kMaxVisits = 512;

class TypeFinder {
 public:
  explicit TypeFinder(const Json& root) : root_(root) {}

  // Of the alternatives for the whole of the parameters, only those that say something of this one count.
  ParameterType find(std::string_view name) {
    Types declared = 0;
    Types further = 0;
    const auto gather = [&](const Json* schema, Types& all) {
      const Types types = schema ? combine(*schema, [&](const Json& part) { return own_types(part); }) : kAnyType;
      if (types != kAnyType) all |= types;
    };
    combine(root_, [&](const Json& object) {
      const Json* properties = member(object, "properties");
      const Json* schema = properties ? member(*properties, name) : nullptr;
      found_.declared |= schema != nullptr;
      gather(schema ? schema : member(object, "additionalProperties"), schema ? declared : further);
      return kAnyType;
    });
    found_.types = found_.declared ? declared : further;
    if (found_.types == 0) found_.types = kAnyType;
    return std::move(found_);
  }

 private:
  // Applies `own` to a schema and to all that it is composed of.
  Types combine(const Json& schema, const std::function<Types(const Json&)>& own) {
    if (schema == false) return 0;
    if (++visits_ > kMaxVisits || !schema.is_object()) return kAnyType;
    Types types = own(schema);
    if (const Json* reference = member(schema, "$ref")) {
      if (const Json* target = resolve_reference(root_, *reference)) types &= combine(*target, own);
    }
    if (const Json* parts = member(schema, "allOf")) {
      for (const Json& part : *parts) types &= combine(part, own);
    }
    for (const char* keyword : {"anyOf", "oneOf"}) {
      const Json* choices = member(schema, keyword);
      if (!choices) continue;
      Types any = 0;
      for (const Json& choice : *choices) any |= combine(choice, own);
      types &= any;
    }
    return types;
  }

  Types own_types(const Json& schema) {
    Types types = kAnyType;
    if (const Json* names = member(schema, "type")) types = named_types(*names);
    if (const Json* nullable = member(schema, "nullable"); nullable && *nullable == true) types |= kNull;
    if (const Json* value = member(schema, "const")) types &= listed(*value);
    if (const Json* values = member(schema, "enum")) {
      Types any = 0;
      for (const Json& value : *values) any |= listed(value);
      types &= any;
    }
    return types;
  }

  Types listed(const Json& value) {
    if (value.is_string()) found_.listed_strings.emplace_back(value.get_ref<const std::string&>());
    return type_of(value);
  }

  const Json& root_;
  ParameterType found_;
  int visits_ = 0;
};

}  // namespace

std::vector<Tool> list_tools(const Json& tools) {
  std::vector<Tool> list;
  if (!tools.is_array()) return list;
  for (const Json& entry : tools) {
    const Json* nested = member(entry, "function");
    const Json& function = nested ? *nested : entry;
    const Json* name = member(function, "name");
    if (!name || !name->is_string()) continue;
    const Json* parameters = member(function, "parameters");
    const Json* strict = member(function, "strict");
    list.push_back({name->get_ref<const std::string&>(), parameters && !parameters->is_null() ? parameters : nullptr,
                    strict && *strict == true});
  }
  return list;
}

ParameterType parameter_type(const Json& parameters, std::string_view name) {
  return TypeFinder(parameters).find(name);
}

}  // namespace ferrule::text
