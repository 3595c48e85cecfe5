#include "settings/table.h"

#include <cctype>
#include <stdexcept>
#include <utility>

#include "core/log.h"

namespace ferrule::settings {
namespace {

std::optional<double> number_in(const Value& value) {
  if (const auto* whole = std::get_if<int64_t>(&value)) return static_cast<double>(*whole);
  if (const auto* count = std::get_if<uint64_t>(&value)) return static_cast<double>(*count);
  if (const auto* real = std::get_if<double>(&value)) return *real;
  return std::nullopt;
}

}  // namespace

std::string Setting::flag() const { return names.substr(names.rfind(',') + 1); }

std::string Setting::key() const {
  std::string spelled = flag();
  spelled.erase(0, spelled.find_first_not_of('-'));
  std::ranges::replace(spelled, '-', '_');
  return spelled;
}

void Setting::assign(const std::string& value, Origin from) {
  origin = from;
  given = takes != Takes::Nothing || value == "true";
  try {
    set(value);
  } catch (const InputError& error) {
    if (takes == Takes::Nothing && given) throw InputError("{} is {}", flag(), error.what());
    throw InputError("{} {}: {}", flag(), value, error.what());
  }
}

std::vector<std::string> Setting::paths() const {
  if (path == Path::None) return {};
  const Value value = get();
  if (const auto* several = std::get_if<std::vector<std::string>>(&value)) return *several;
  const auto& one = std::get<std::string>(value);
  return one.empty() ? std::vector<std::string>() : std::vector{one};
}

Setting& Setting::by_default(std::string description) {
  shown_default = std::move(description);
  return *this;
}

Setting& Setting::naming(Path kind) {
  path = kind;
  return *this;
}

Setting& Setting::harmless() {
  changes = Changes::Nothing;
  return *this;
}

Setting& Setting::through(std::string stored_effect) {
  changes = Changes::Result;
  effect = std::move(stored_effect);
  return *this;
}

Setting& Setting::needs(std::string other_flag) {
  needed_flag = std::move(other_flag);
  return *this;
}

Setting& Setting::only_for(std::vector<std::string> own_actions) {
  actions = std::move(own_actions);
  return *this;
}

Setting& Setting::read_by(Getter getter) {
  get = std::move(getter);
  const Value value = get();
  if (const auto* text = std::get_if<std::string>(&value)) shown_default = *text;
  return *this;
}

void Table::group(const std::string& heading, Changes changes) {
  heading_ = heading;
  changes_ = changes;
}

Setting& Table::add(const std::string& names, const std::string& label, const std::string& help, Takes takes,
                    Setting::Setter setter) {
  return rows_.emplace_back(Setting{.names = names,
                                    .label = label,
                                    .help = help,
                                    .takes = takes,
                                    .set = std::move(setter),
                                    .heading = heading_,
                                    .changes = changes_});
}

Setting& Table::option(const std::string& names, const std::string& label, const std::string& help,
                       Setting::Setter setter) {
  return add(names, label, help, Takes::Value, std::move(setter));
}

Setting& Table::action(const std::string& names, const std::string& help, std::function<void()> effect) {
  return add(names, "", help, Takes::Nothing, [effect = std::move(effect)](const std::string& value) {
    if (value != "true" && value != "false") throw InputError("it must be true or false");
    if (value == "true") effect();
  });
}

Setting& Table::toggle(const std::string& names, bool& target, const std::string& help, bool value) {
  return action(names, help, [&target, value] { target = value; }).read_by([&target, value] {
    return target == value;
  });
}

Setting& Table::list(const std::string& names, const std::string& label, std::vector<std::string>& target,
                     const std::string& help) {
  const auto append = [&target](const std::string& value) {
    for (std::string& item : parse_list(value)) target.push_back(std::move(item));
  };
  return bound(add(names, label, help, Takes::List, append), target);
}

Setting& Table::repeated(const std::string& names, const std::string& label, std::vector<std::string>& target,
                         const std::string& help) {
  const auto append = [&target](const std::string& value) { target.push_back(value); };
  return bound(add(names, label, help, Takes::Repeated, append), target);
}

Setting& Table::duration(const std::string& names, double& seconds, const std::string& help) {
  const auto set = [&seconds](const std::string& value) { seconds = parse_duration(value); };
  return bound(option(names, "TIME", help, set), seconds).by_default(seconds > 0 ? format_text("{:g}s", seconds) : "");
}

Setting& Table::choice(const std::string& names, const std::vector<std::string>& choices, const std::string& help,
                       Setting::Setter setter) {
  std::string listed;
  for (const std::string& name : choices) listed.append(listed.empty() ? "" : ", ").append(name);
  Setting& setting = option(names, "NAME", help.empty() ? "" : help + ": " + listed,
                            [choices, listed, setter = std::move(setter)](const std::string& typed) {
                              std::string value = typed;
                              for (char& letter : value) letter = static_cast<char>(std::tolower(letter & 0xFF));
                              if (std::ranges::count(choices, value) == 0)
                                throw InputError("it must be one of {}", listed);
                              setter(value);
                            });
  setting.choices = choices;
  return setting;
}

Setting& Table::choice(const std::string& names, const std::vector<std::string>& choices, std::string& target,
                       const std::string& help) {
  return bound(choice(names, choices, help, [&target](const std::string& name) { target = name; }), target);
}

void Table::peers(const std::vector<PeerFlag>& flags) {
  for (const PeerFlag& peer : flags) {
    for (const std::string& name : peer.names) {
      const auto answer = [name, peer](const std::string& value) {
        if (peer.answer == PeerFlag::Answer::Notice) return notice("{} has no effect: {}", name, peer.reason);
        if (std::ranges::count(peer.accepted, value) == 0) throw InputError("not supported: {}", peer.reason);
      };
      (peer.takes == Takes::Nothing ? action(name, "", [answer] { answer(""); }) : option(name, "", "", answer))
          .harmless();
    }
  }
}

// A default outside the range stands for "not set".
Setting& Table::with_range(Setting& setting, Range range) {
  const std::optional<double> number = number_in(setting.get());
  if (number && (range.above_lowest ? *number > range.lowest : *number >= range.lowest))
    setting.shown_default = format_text("{:.7g}", *number);
  return setting;
}

const Setting* Table::find(const std::string& name) const {
  const auto found = std::ranges::find_if(
      rows_, [&](const Setting& row) { return std::ranges::count(parse_list(row.names), name) > 0; });
  return found == rows_.end() ? nullptr : &*found;
}

Setting* Table::find(const std::string& name) { return const_cast<Setting*>(std::as_const(*this).find(name)); }

Setting& Table::at(const std::string& name) {
  Setting* setting = find(name);
  if (setting == nullptr) throw std::out_of_range("there is no setting " + name);
  return *setting;
}

bool Table::given(const std::string& name) const {
  const Setting* setting = find(name);
  return setting != nullptr && setting->given;
}

void Table::check(const std::string& command, const std::string& chosen_action) const {
  for (const Setting& row : rows_) {
    if (row.given && !row.actions.empty() && std::ranges::count(row.actions, chosen_action) == 0)
      throw InputError("{} {} takes no {}", command, chosen_action, row.flag());
  }
  for (const Setting& row : rows_) {
    if (row.given && !row.needed_flag.empty() && !given(row.needed_flag))
      throw InputError("{} needs {}", row.flag(), row.needed_flag);
  }
}

void Table::refuse(std::initializer_list<const char*> names, const char* reason) const {
  for (const char* name : names) {
    if (given(name)) throw InputError("{} cannot be used here: {}", name, reason);
  }
}

std::string flag_of_key(const std::string& key) {
  std::string flag = "--" + key;
  std::ranges::replace(flag, '_', '-');
  return flag;
}

void require(const std::string& value, const char* flag) {
  if (value.empty()) throw InputError("{} is required", flag);
}

}  // namespace ferrule::settings
