#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "text/json_values.h"
#include "text/rules/formats.h"
#include "text/rules/numbers.h"
#include "text/rules/rules.h"

namespace ferrule::text {

// Schemas that all apply to one value.
using Schemas = std::vector<const Json*>;

struct Property {
  std::string_view name;
  bool required = false;
};

// One way to satisfy some schemas, with every reference followed and every choice made.
struct Variant {
  Types types = kAnyType;
  std::optional<std::vector<const Json*>> values;  // by "enum" and "const"
  NumberRange range;
  Count length;
  Count item_count;
  Count property_count;
  std::optional<std::string_view> pattern;
  std::span<const StringFormat> format;  // empty beside a pattern or listed values, which say more
  bool describes_items = false;
  bool describes_properties = false;
  Schemas parts;
  std::vector<std::pair<const Json*, const Json*>> exclusive_choices;  // each "oneOf", and the branch taken

  // Declared or required, in the schema's order.
  std::vector<Property> properties() const;
  // Whether others are written too: where the schema asks for them, or declares none.
  bool has_further_properties() const;
  // Without a name, those of further properties.
  Schemas of_property(std::optional<std::string_view> name) const;
  Schemas of_property_names() const;
  size_t tuple_length() const;
  Schemas of_item(size_t index) const;
};

// Throws InputError that names any keyword that is malformed, or that would change what is valid and is not enforced.
// References start at `root`, and the work is charged to `rules`.
std::vector<Variant> variants_of(const Schemas& schemas, const Json& root, Rules& rules);

// The schema without the keywords that can never be enforced and, if `further`, those that cannot always. All that was
// valid still is.
Json loosened(const Json& schema, bool further);

}  // namespace ferrule::text
