// CLI11 does the parsing, in this one source file, since its header is slow to compile.
#include "settings/command_line.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <ranges>

#include "core/error.h"

namespace ferrule::settings {
namespace {

constexpr auto kTyped = Setting::Origin::CommandLine;

// CLI11 gives values such as "{}" and "[[aa]]" meanings of its own. A NUL, which no argument holds, hides them.
std::string shielded(std::string argument) {
  const size_t value = argument.starts_with("--") ? argument.find('=') + 1 : 0;
  if (argument[value] == '[' || argument[value] == '{') argument.insert(value, 1, '\0');
  return argument;
}

CLI::Option* add_option(CLI::App& app, Setting& setting, const std::string& help) {
  if (setting.takes == Takes::Nothing) {
    const auto set = [&setting](int64_t count) { setting.assign(count > 0 ? "true" : "false", kTyped); };
    return app.add_flag_function(setting.names, set, help)->take_last();
  }
  // Each value as typed: CLI11's own conversions would unquote and split it.
  const auto set = [&setting](const CLI::results_t& values) {
    for (const std::string& value : values) setting.assign(value.substr(value.starts_with('\0') ? 1 : 0), kTyped);
    return true;
  };
  CLI::Option* option = app.add_option(setting.names, set, help)->type_name(setting.label);
  if (setting.takes == Takes::List) option->expected(1, -1)->allow_extra_args();
  return setting.takes == Takes::Value ? option->take_last() : option->take_all();
}

}  // namespace

std::optional<std::string> parse_flags(Table& table, std::span<const std::string> arguments, const std::string& command,
                                       const std::string& summary) {
  CLI::App app(summary, "ferrule " + command);
  app.get_formatter()->column_width(44);
  for (Setting& setting : table.rows()) {
    const std::string& fallback = setting.shown_default;
    const std::string help = fallback.empty() ? setting.help : format_text("{} ({})", setting.help, fallback);
    add_option(app, setting, help)->group(setting.help.empty() ? "" : setting.heading);
  }
  std::vector<std::string> reversed;
  std::ranges::transform(std::views::reverse(arguments), std::back_inserter(reversed), shielded);
  try {
    app.parse(reversed);
    return std::nullopt;
  } catch (const CLI::CallForHelp&) {
    return app.help();
  } catch (const CLI::ParseError& error) {
    throw InputError("{}; see {} --help", error.what(), app.get_name());
  }
}

}  // namespace ferrule::settings
