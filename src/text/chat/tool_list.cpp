#include "text/chat/tool_list.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "text/chat/fields.h"
#include "text/json_values.h"
#include "text/reply/tools.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

template <class Predicate>
void erase_fields(Json& object, const Predicate& is_unwanted) {
  Json kept = Json::object();
  // Appended directly, since a lookup for each of many keys would take quadratic time.
  auto& fields = kept.get_ref<Json::object_t&>();
  for (auto field = object.begin(); field != object.end(); ++field) {
    if (!is_unwanted(field.key(), *field)) fields.emplace_back(field.key(), std::move(*field));
  }
  object = std::move(kept);
}

// Under these keywords a schema holds values, where null means itself.
bool holds_values(std::string_view keyword) {
  return keyword == "default" || keyword == "const" || keyword == "enum" || keyword == "examples";
}

bool holds_named_schemas(std::string_view keyword) {
  return keyword == "properties" || keyword == "$defs" || keyword == "definitions";
}

bool may_be_null(const Json& schema) {
  return (parameter_type({{"properties", {{"value", schema}}}}, "value").types & kNull) != 0;
}

void drop_schema_padding(Json& schema) {
  if (schema.is_array()) std::ranges::for_each(schema, drop_schema_padding);
  if (!schema.is_object()) return;
  const auto is_null = [&](const char* keyword) { return schema.contains(keyword) && schema[keyword].is_null(); };
  if (is_null("const") && schema.contains("type") && (named_types(schema["type"]) & kNull) == 0) schema.erase("const");
  erase_fields(schema, [](const std::string& keyword, const Json& value) {
    return value.is_null() && keyword != "default" && keyword != "const";
  });
  for (auto field = schema.begin(); field != schema.end(); ++field) {
    if (holds_named_schemas(field.key()) && field->is_object()) {
      erase_fields(*field, [](const std::string&, const Json& value) { return value.is_null(); });
      std::ranges::for_each(*field, drop_schema_padding);
    } else if (!holds_values(field.key())) {
      drop_schema_padding(*field);
    }
  }
  if (is_null("default") && !may_be_null(schema)) schema.erase("default");
}

Json standard_tool(const Json& value) {
  const NumberSpellings none;
  const Json* nested = member(value, "function");
  LooseFields tool(nested != nullptr && nested->is_object() ? *nested : value, none);
  Json function = {{"name", tool.text("name")}, {"description", tool.optional_text("description")}};
  const Json* given = tool.peek(tool.first_of({"parameters", "input_schema", "inputschema"}));
  Json parameters = given != nullptr ? *given : Json{{"type", "object"}, {"properties", Json::object()}};
  if (parameters.is_string()) parameters = parse_json(parameters.get<std::string>(), "'parameters'");
  if (!parameters.is_object()) throw InputError("'parameters' must be an object, not {}", parameters.type_name());
  drop_schema_padding(parameters);
  function["parameters"] = std::move(parameters);
  if (const Json* strict = tool.peek("strict"); strict != nullptr && *strict == true) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

void drop_argument_padding(Json& value, const Json* schema, const Json& root) {
  const Json* reference = schema != nullptr ? member(*schema, "$ref") : nullptr;
  if (reference != nullptr) schema = resolve_reference(root, *reference);
  if (schema == nullptr) return;
  if (value.is_array()) {
    for (Json& item : value) drop_argument_padding(item, member(*schema, "items"), root);
  }
  const Json* properties = member(*schema, "properties");
  // An object that declares nothing may hold anything, but a tool that declares nothing takes nothing.
  if (!value.is_object() || (properties == nullptr && schema != &root)) return;
  const Json* required = member(*schema, "required");
  erase_fields(value, [&](const std::string& name, const Json& argument) {
    if (!argument.is_null()) return false;
    if (required != nullptr && std::ranges::find(*required, Json(name)) != required->end()) return false;
    const ParameterType type = parameter_type(*schema, name);
    return !type.declared || (type.types & kNull) == 0;
  });
  for (auto field = value.begin(); properties != nullptr && field != value.end(); ++field)
    drop_argument_padding(*field, member(*properties, field.key()), root);
}

}  // namespace

Json standard_tools(const Json& tools) {
  if (tools.is_string()) {
    const auto& text = tools.get_ref<const std::string&>();
    return without_leading_blank(text).empty() ? Json::array() : standard_tools(parse_json(text, "'tools'"));
  }
  if (tools.is_object()) return standard_tools(Json::array({tools}));
  if (!tools.is_array() && !tools.is_null()) throw InputError("'tools' must be a list, not {}", tools.type_name());
  Json list = Json::array();
  for (const Json& tool : tools) {
    try {
      list.push_back(standard_tool(tool.is_string() ? parse_json(tool.get<std::string>(), "its text") : tool));
    } catch (const InputError& error) {
      throw InputError("tool {} of 'tools': {}", list.size() + 1, error.what());
    }
  }
  return list;
}

void drop_padding(Json& arguments, std::string_view tool, const Json& tools) {
  for (const Tool& known : list_tools(tools)) {
    if (known.name == tool && known.parameters != nullptr)
      drop_argument_padding(arguments, known.parameters, *known.parameters);
  }
}

}  // namespace ferrule::text
