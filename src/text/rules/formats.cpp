#include "text/rules/formats.h"

#include <algorithm>
#include <vector>

namespace ferrule::text {
namespace {

std::vector<StringFormat> make_formats() {
  const std::string year = "(?:[1-9][0-9]{3}|0(?:[1-9][0-9]{2}|0(?:[1-9][0-9]|0[1-9])))";
  const std::string fourth = "(?:0[48]|[2468][048]|[13579][26])";
  const std::string day =
      "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)";
  const std::string date = "(?:" + year + '-' + day + "|(?:[0-9]{2}" + fourth + '|' + fourth + "00)-02-29)";
  const std::string minute = "(?:[01][0-9]|2[0-3]):[0-5][0-9]";
  const std::string second = minute + ":[0-5][0-9]";
  const std::string time = second + "(?:\\.[0-9]{1,6})?(?:Z|[+-]" + minute + ')';
  const std::string count = "[0-9]{1,6}";
  const std::string hours =
      "T(?:" + count + "H(?:" + count + "M(?:" + count + "S)?)?|" + count + "M(?:" + count + "S)?|" + count + "S)";
  const std::string days =
      "(?:" + count + "Y(?:" + count + "M(?:" + count + "D)?)?|" + count + "M(?:" + count + "D)?|" + count + "D)";
  const std::string label = "[a-zA-Z0-9]{1,20}(?:-[a-zA-Z0-9]{1,12}){0,2}";
  const std::string host = "(?:" + label + "\\.){0,4}[a-zA-Z]{2,20}";
  const std::string word = "[a-zA-Z0-9_+-]{1,20}";
  const std::string byte = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
  const std::string group = "[0-9a-fA-F]{1,4}";
  std::string ipv6 = "(?:(?:" + group + ":){7}" + group;
  for (int before = 0; before < 8; ++before) {
    const auto groups = [&](int most) { return "(?:" + group + ":){0," + std::to_string(most - 1) + '}' + group; };
    ipv6 += '|' + (before == 0 ? "" : "(?:" + group + ":){" + std::to_string(before - 1) + '}' + group) +
            "::" + (before == 7 ? "" : "(?:" + groups(7 - before) + ")?");
  }
  const std::string path = "(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})";
  const std::string uri = "[a-z]{2,12}://(?:" + host + '|' + byte + "(?:\\." + byte +
                          "){3})(?::[1-9][0-9]{0,3})?(?:[/?]" + path + "{0,120})?(?:#" + path + "{0,40})?";
  std::vector<StringFormat> formats = {
      {"date", date, {10, 10}},
      {"time", time, {9, 21}},
      {"date-time", date + 'T' + time, {20, 32}},
      {"duration", "P(?:" + days + "(?:" + hours + ")?|" + hours + '|' + count + "W)", {3, 44}},
      {"uuid", "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", {36, 36}},
      {"email", word + "(?:\\." + word + "){0,2}@(?:" + label + "\\.){1,3}[a-zA-Z]{2,20}", {6, 224}},
      {"email",
       word + "(?:\\.[a-zA-Z0-9_+-]{1,12})?@(?:[a-zA-Z0-9]{1,16}\\.)(?:[a-zA-Z]{2,4}\\.)?[a-zA-Z]{2,8}",
       {6, 64}},
      {"hostname", host, {2, 208}},
      {"ipv4", byte + "(?:\\." + byte + "){3}", {7, 15}},
      {"ipv6", ipv6 + ')', {2, 39}},
      {"uri", uri, {7, 710}},
      {"uri", "[a-z]{2,12}://(?:[a-zA-Z0-9]{1,20}\\.){0,3}[a-zA-Z]{2,12}(?:/[a-zA-Z0-9._~&=/?-]{0,100})?", {7, 191}}};
  for (StringFormat& format : formats) format.pattern = '^' + format.pattern + '$';
  return formats;
}

}  // namespace

std::span<const StringFormat> find_string_format(std::string_view name) {
  static const std::vector<StringFormat> formats = make_formats();
  const auto is_it = [&](const StringFormat& format) { return format.name == (name == "url" ? "uri" : name); };
  const auto first = std::ranges::find_if(formats, is_it);
  return {first, std::find_if_not(first, formats.end(), is_it)};
}

}  // namespace ferrule::text
