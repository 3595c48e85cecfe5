#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/json.h"

namespace ferrule::jinja {

class Value;
struct Arguments;
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;
using Function = std::function<Value(const Arguments&)>;

// A Python value as a template sees it. Copies share their contents, which never change, except in a namespace.
// Reading one as the wrong kind throws InputError.
class Value {
 public:
  enum class Kind : uint8_t {
    Undefined,
    None,
    Bool,
    Int,
    Float,
    String,
    Markup,  // a string marked safe: adding another escapes that one
    List,
    Tuple,
    View,       // of a dict's keys, values or items
    Generator,  // what map and select give; true even if empty
    Dict,
    Namespace,
    Loop,
    Method,
    Function,
  };

  Value() = default;
  // Remembers the name that was looked up, for the error if it is used.
  static Value undefined(const Value& name);
  static Value none() { return {Kind::None, 0}; }
  static Value of_bool(bool flag) { return {Kind::Bool, flag ? 1 : 0}; }
  static Value of_int(int64_t number) { return {Kind::Int, number}; }
  static Value of_size(size_t number) { return of_int(static_cast<int64_t>(number)); }
  static Value of_float(double number);
  static Value of_text(std::string text, Kind kind = Kind::String);
  static Value of_view(std::string_view text) { return of_text(std::string(text)); }
  static Value of_items(Items items, Kind kind = Kind::List);
  static Value of_entries(Entries entries);
  // The renderer owns the entries, so a namespace that holds itself leaks nothing.
  static Value of_namespace(Entries& entries);
  static Value of_loop(const Value& items, size_t index);
  static Value of_function(Function function);
  static Value of_json(const Json& json);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool defined() const { return kind_ != Kind::Undefined; }
  // Undefined or none, as an argument that was left out is.
  bool absent() const { return kind_ <= Kind::None; }
  bool is_integer() const { return kind_ == Kind::Bool || kind_ == Kind::Int; }
  bool is_number() const { return is_integer() || kind_ == Kind::Float; }
  bool is_text() const { return kind_ == Kind::String || kind_ == Kind::Markup; }
  bool is_indexable() const { return kind_ == Kind::List || kind_ == Kind::Tuple; }
  bool has_items() const { return kind_ >= Kind::List && kind_ <= Kind::Generator; }
  bool truthy() const;
  std::string_view type_name() const;

  int64_t integer() const;
  double real() const;
  const std::string& text() const;
  // Also of a loop, and of a method, whose items are its object and its name.
  const Items& items() const;
  const Entries& entries() const;
  Entries& namespace_entries() const;
  size_t loop_index() const { return static_cast<size_t>(number_); }
  const Function& function() const;

  // What a for loop visits, as a value that has items.
  Value iterated() const;
  size_t length() const;

  // "'x' is undefined", or "expected a string, not int".
  InputError not_a(std::string_view expected) const;

 private:
  Value(Kind kind, int64_t number, std::shared_ptr<void> contents = nullptr, int depth = 0);

  template <class T>
  T& contents() const {
    return *static_cast<T*>(contents_.get());
  }

  Kind kind_ = Kind::Undefined;
  int depth_ = 0;
  int64_t number_ = 0;  // a float's bits, for a float
  std::shared_ptr<void> contents_;
};

// Python's == and <.
bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);

const Value* find_entry(const Entries& entries, const Value& key);
void set_entry(Entries& entries, const Value& key, Value value);

struct Arguments {
  Items positional;
  Entries named;

  // One value for each parameter, undefined where none was given. Throws InputError for any argument left over.
  Items bind(std::string_view function, const std::vector<std::string_view>& parameters) const;
};

}  // namespace ferrule::jinja
