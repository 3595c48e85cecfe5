#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "settings/values.h"

namespace ferrule::settings {

// A List takes several values, which may be joined by commas. A Repeated setting takes one each time it is given.
enum class Takes : uint8_t { Nothing, Value, List, Repeated };
// What a setting's value names on disk. A Model or Data may also be a hub id, and a Place is written to.
enum class Path : uint8_t { None, Model, Data, File, Place };
// Whether a run's steps depend on it, so that the run resumes only with the same.
enum class Changes : uint8_t { Result, Nothing };

// One row of a table. It is bound to its field of an options struct, whose value at the declaration is the default.
struct Setting {
  // Throws InputError with the reason alone. One that takes nothing gets "true" or "false".
  using Setter = std::function<void(const std::string& value)>;
  using Getter = std::function<Value()>;
  enum class Origin : uint8_t { Default, File, CommandLine };

  std::string names;  // "-m,--model", or a bare word for a positional argument
  std::string label;  // of its value in --help
  std::string help;   // without any it is hidden
  Takes takes = Takes::Value;
  Setter set;
  Getter get;  // may be empty, unless a checkpoint stores the value
  std::string heading;
  std::string shown_default;
  std::vector<std::string> choices;
  Path path = Path::None;
  Changes changes = Changes::Result;
  std::string effect;  // if set, a checkpoint stores this effect of the setting in place of its value
  std::string needed_flag;
  std::vector<std::string> actions;  // of its command that take it; empty for all

  Origin origin = Origin::Default;
  bool given = false;  // a switch that is set to false is not

  // The last of its names, as in "--lora-r"; and the same as files spell it, "lora_r".
  std::string flag() const;
  std::string key() const;
  // Errors name the flag and the value.
  void assign(const std::string& value, Origin from);
  // Its value as paths: none, one or several.
  std::vector<std::string> paths() const;

  Setting& by_default(std::string description);
  Setting& naming(Path kind);
  Setting& harmless();
  Setting& through(std::string stored_effect);
  // It is refused unless that other flag is given too.
  Setting& needs(std::string other_flag);
  Setting& only_for(std::vector<std::string> own_actions);
  Setting& read_by(Getter getter);
};

// A flag of another program, which Ferrule does not have.
struct PeerFlag {
  // One that cannot change the result gets a notice. Any other is refused, unless its value is among `accepted`.
  enum class Answer : uint8_t { Notice, Refusal };

  std::vector<std::string> names;
  Takes takes;
  Answer answer;
  std::string reason;
  std::vector<std::string> accepted;
};

// The settings of one job. Its flags, --help, config files, recipes and the check on resuming all derive from this.
// Targets must outlive the table.
class Table {
 public:
  Table() = default;
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table() = default;

  // For the rows that follow: their heading in --help, and what they change unless they say otherwise.
  void group(const std::string& heading, Changes changes = Changes::Result);

  Setting& add(const std::string& names, const std::string& label, const std::string& help, Takes takes,
               Setting::Setter setter);
  Setting& option(const std::string& names, const std::string& label, const std::string& help, Setting::Setter setter);
  Setting& action(const std::string& names, const std::string& help, std::function<void()> effect);
  Setting& toggle(const std::string& names, bool& target, const std::string& help, bool value = true);
  Setting& list(const std::string& names, const std::string& label, std::vector<std::string>& target,
                const std::string& help);
  Setting& repeated(const std::string& names, const std::string& label, std::vector<std::string>& target,
                    const std::string& help);
  Setting& duration(const std::string& names, double& seconds, const std::string& help);
  Setting& choice(const std::string& names, const std::vector<std::string>& choices, const std::string& help,
                  Setting::Setter setter);
  Setting& choice(const std::string& names, const std::vector<std::string>& choices, std::string& target,
                  const std::string& help);
  void peers(const std::vector<PeerFlag>& flags);

  template <class Target>
  Setting& text(const std::string& names, const std::string& label, Target& target, const std::string& help) {
    return bound(option(names, label, help, [&target](const std::string& value) { target = value; }), target);
  }
  template <class Target>
  Setting& integer(const std::string& names, Target& target, Range range, const std::string& help) {
    const auto set = [&target, range](const std::string& value) { target = parse_integer(value, range); };
    return with_range(bound(option(names, "N", help, set), target), range);
  }
  template <class Target>
  Setting& number(const std::string& names, Target& target, Range range, const std::string& help) {
    const auto set = [&target, range](const std::string& value) { target = parse_number(value, range); };
    return with_range(bound(option(names, "X", help, set), target), range);
  }
  // For an enum or a bool, whose values are the choices in order.
  template <class Target>
  Setting& named(const std::string& names, const std::vector<std::string>& choices, Target& target,
                 const std::string& help) {
    const auto set = [&target, choices](const std::string& name) {
      target = static_cast<Target>(std::ranges::find(choices, name) - choices.begin());
    };
    return choice(names, choices, help, set).read_by([&target, choices] {
      return choices.at(static_cast<size_t>(target));
    });
  }

  std::deque<Setting>& rows() { return rows_; }
  const std::deque<Setting>& rows() const { return rows_; }
  // By any of its names. Null if there is none.
  Setting* find(const std::string& name);
  const Setting* find(const std::string& name) const;
  // Throws std::out_of_range if there is none.
  Setting& at(const std::string& name);
  bool given(const std::string& name) const;

  // Throws InputError for a setting that was given without the flag that it needs, or to another of `command`'s
  // actions.
  void check(const std::string& command = "", const std::string& chosen_action = "") const;
  // Throws InputError with the reason if any of these was given.
  void refuse(std::initializer_list<const char*> names, const char* reason) const;

 private:
  template <class Target>
  static Setting& bound(Setting& setting, Target& target) {
    return setting.read_by([&target] { return value_of(target); });
  }
  static Setting& with_range(Setting& setting, Range range);

  std::deque<Setting> rows_;
  std::string heading_ = "Options";
  Changes changes_ = Changes::Result;
};

// "--lora-r" for the key lora_r or lora-r.
std::string flag_of_key(const std::string& key);

// For what a config file may also supply. Throws InputError if the value is empty.
void require(const std::string& value, const char* flag);

}  // namespace ferrule::settings
