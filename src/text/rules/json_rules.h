#pragma once

#include <functional>
#include <map>

#include "text/reply/markup.h"
#include "text/rules/schema.h"

namespace ferrule::text {

// Writes the rules for the values that one schema admits, as JSON or in a call format's own syntax. Every text that
// they match is valid. Properties come in the schema's order, or sorted for Gemma, and blank space is bounded.
class JsonRules {
 public:
  // How the properties of an object are written.
  struct Layout {
    Expression separator;
    // A key and its value. Only a declared property has a name.
    std::function<Expression(const Expression& key, const Schemas& value, std::optional<std::string_view> name)> entry;
    bool quotes_keys = true;
  };

  // The first two must outlive it. Free strings hold none of the markers.
  JsonRules(const Json& root, Rules& rules, std::vector<std::string_view> markers = {}, Syntax syntax = Syntax::Json);

  std::vector<Variant> variants(const Schemas& schemas) { return variants_of(schemas, root_, rules_); }
  Expression value(const Schemas& schemas);
  // Only values of these types.
  Expression value(const Variant& variant, Types types);
  // One or more of them, and whether there may also be none.
  std::pair<Expression, bool> properties(const Variant& variant, const Layout& layout);

 private:
  struct Known {
    Expression name;  // made early only if the schema refers to itself
    bool in_progress = true;
  };

  Expression blank();
  // A value that the schema lists.
  Expression exactly(const Json& listed) const;
  // What `content` gives for each kind of quotes that the syntax has, between them.
  Expression quoted(const std::function<Expression(std::string_view quote)>& content) const;
  Expression spell(const Characters& set, std::string_view quote);
  Expression any_characters(std::string_view quote);
  Expression string_content(const Variant& variant, std::string_view quote);
  Expression array(const Variant& variant);
  Expression object(const Variant& variant);
  Expression further_key(const Variant& variant, const std::vector<Property>& declared, bool is_quoted);

  const Json& root_;
  Rules& rules_;
  std::vector<std::string_view> markers_;
  Syntax syntax_;
  std::map<Schemas, Known> known_;
  int depth_ = 0;
};

}  // namespace ferrule::text
