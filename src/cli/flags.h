#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cli/bounds.h"

namespace ferrule::cli {

// A command's flags. CLI11 does the parsing, in one source file, since its header is slow to compile.
// Names are CLI11's: "-m,--model", or a bare word for a positional argument. Targets must outlive parse().
class Flags {
 public:
  using Setter = std::function<void(const std::string& value)>;

  struct Range {
    double lowest = 0;
    double highest = kMaxCount;
    bool above_lowest = false;
    bool below_highest = false;
  };

  Flags(const std::string& command, const std::string& description);
  ~Flags();

  // The heading in --help for the flags that follow.
  void group(const std::string& heading);

  // A setter throws InputError with the reason alone; the flag and value are put before it.
  void option(const std::string& names, const std::string& label, const std::string& help, Setter setter);
  // Takes one or more values, which may also be joined by commas.
  void list(const std::string& names, const std::string& label, std::vector<std::string>& target,
            const std::string& help);
  // May be given many times, with one value each.
  void repeated(const std::string& names, const std::string& label, const std::string& help, Setter setter);
  void action(const std::string& names, const std::string& help, std::function<void()> effect);

  void toggle(const std::string& names, bool& target, const std::string& help, bool value = true) {
    action(names, help, [&target, value] { target = value; });
  }
  template <class Target>
  void text(const std::string& names, const std::string& label, Target& target, const std::string& help) {
    option(names, label, help, [&target](const std::string& value) { target = value; });
  }
  template <class Target>
  void integer(const std::string& names, Target& target, Range range, const std::string& help) {
    option(names, "N", help, [&target, range](const std::string& value) { target = parse_integer(value, range); });
  }
  template <class Target>
  void number(const std::string& names, Target& target, Range range, const std::string& help) {
    option(names, "X", help, [&target, range](const std::string& value) { target = parse_number(value, range); });
  }
  void choice(const std::string& names, const std::vector<std::string>& choices, const std::string& help,
              Setter setter);

  // Sets the target to the choice's index.
  template <class Target>
  void named(const std::string& names, const std::vector<std::string>& choices, Target& target,
             const std::string& help) {
    choice(names, choices, help, [&target, choices](const std::string& name) {
      target = static_cast<Target>(std::ranges::find(choices, name) - choices.begin());
    });
  }
  void duration(const std::string& names, double& seconds, const std::string& help) {
    option(names, "TIME", help, [&seconds](const std::string& value) { seconds = parse_duration(value); });
  }

  enum class Takes : uint8_t { Nothing, Value };
  // A peer's flag that cannot change the result: accepted with a notice.
  void without_effect(const std::string& names, Takes takes, const std::string& reason);
  // A peer's flag that would change the result: refused, unless its value is one of `harmless`.
  void unsupported(const std::string& names, Takes takes, const std::string& reason,
                   std::vector<std::string> harmless = {});

  // False if it printed help instead. Throws InputError.
  bool parse(std::span<const std::string> arguments);
  bool has(const std::string& name) const;
  bool given(const std::string& name) const;
  // Sets a flag from a file, unless the command line gave it. A flag without a value takes "true" or "false".
  void set_default(const std::string& name, const std::string& value);

  static int64_t parse_integer(const std::string& value, Range range);
  static double parse_number(const std::string& value, Range range);
  // Seconds, or a number with s, m, h or d.
  static double parse_duration(const std::string& value);

 private:
  struct Parser;
  std::unique_ptr<Parser> parser_;
};

}  // namespace ferrule::cli
