#include <array>
#include <ctime>
#include <mutex>

#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"
#include "text/unicode.h"

namespace ferrule::jinja {
namespace {

Value range(const Arguments& arguments) {
  const Items bounds = arguments.bind("range", {"start", "stop", "step"});
  const int64_t start = bounds[1].defined() ? bounds[0].integer() : 0;
  const int64_t stop = bounds[bounds[1].defined() ? 1 : 0].integer();
  const int64_t step = bounds[2].defined() ? bounds[2].integer() : 1;
  if (step == 0) throw InputError("a range's step cannot be zero");
  Items numbers;
  for (int64_t number = start; step > 0 ? number < stop : number > stop;) {
    if (numbers.size() == kMaxRange) throw InputError("a range has more than {} numbers", kMaxRange);
    numbers.push_back(Value::of_int(number));
    if (__builtin_add_overflow(number, step, &number)) break;
  }
  return Value::of_items(std::move(numbers));
}

Value raise_exception(const Arguments& arguments) {
  throw InputError("the template rejects this conversation: {}",
                   to_text(arguments.bind("raise_exception", {"message"})[0]));
}

Value strftime_now(const Arguments& arguments) {
  const Value format = arguments.bind("strftime_now", {"format"})[0];
  std::array<char, 1024> written{};
  spend(written.size() + format.text().size());
  const std::time_t now = std::time(nullptr);
  static std::mutex mutex;  // std::localtime returns shared memory.
  const std::scoped_lock lock(mutex);
  const size_t length = std::strftime(written.data(), written.size(), format.text().c_str(), std::localtime(&now));
  const std::string_view date(written.data(), length);
  return Value::of_view(date.substr(0, text::valid_utf8_length(date)));
}

}  // namespace

void add_globals(Entries& variables) {
  const auto add = [&](const char* name, Function function) {
    variables.emplace_back(Value::of_text(name), Value::of_function(std::move(function)));
  };
  add("range", range);
  add("raise_exception", raise_exception);
  add("strftime_now", strftime_now);
  add("dict", [](const Arguments& arguments) { return Value::of_entries(entries_from(arguments)); });
}

Entries entries_from(const Arguments& arguments) {
  if (arguments.positional.size() > 1) throw InputError("dict and namespace take at most one unnamed argument");
  Entries entries;
  for (const Value& source : arguments.positional) {
    for (const Value& pair : source.is(Value::Kind::Dict) ? pairs_of(source) : source.items()) {
      if (pair.items().size() != 2) throw pair.not_a("a pair");
      set_entry(entries, pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) set_entry(entries, name, value);
  spend(kStepWork * (4 + 2 * entries.size()));
  return entries;
}

Items pairs_of(const Value& dict) {
  Items pairs;
  for (const auto& [key, value] : dict.entries()) pairs.push_back(Value::of_items({key, value}, Value::Kind::Tuple));
  return pairs;
}

}  // namespace ferrule::jinja
