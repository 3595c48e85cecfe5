#include "plan/budget.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <ranges>

#include "backend/open_device.h"
#include "core/error.h"
#include "core/parse_float.h"

namespace ferrule {
namespace {

std::string normalized(std::string_view text) {
  std::string plain;
  for (const unsigned char letter : text) {
    if (std::isspace(letter) == 0) plain += static_cast<char>(std::tolower(letter));
  }
  return plain;
}

std::string pool_name(const std::string& name) {
  if (const std::optional<std::string> device = full_device_name(name)) return *device;
  throw InputError("--max-memory names the pool '{}'; use {}", name, known_device_names());
}

}  // namespace

size_t parse_bytes(std::string_view text) {
  const std::string plain = normalized(text);
  const char* last = plain.data() + plain.size();
  double bytes = 0;
  const auto [unit_start, failure] = parse_float(plain.data(), last, bytes);
  const std::string_view unit(unit_start, last);
  bool known = unit.empty() || unit == "b";
  if (const size_t power = known ? 0 : std::string_view("kmgt").find(unit.front()) + 1; power > 0) {
    const std::string_view rest = unit.substr(1);
    known = rest.empty() || rest == "b" || rest == "i" || rest == "ib";
    bytes *= std::pow(rest == "b" ? 1000 : 1024, power);
  }
  if (failure != std::errc() || !known || !(bytes >= 1 && bytes < 0x1p60)) {
    throw InputError("'{}' is no amount of memory; write one such as 512MiB or 4.5GiB", text);
  }
  return static_cast<size_t>(bytes);
}

MemoryLimits::MemoryLimits(std::string_view text) {
  for (const auto range : std::views::split(text, ',')) {
    const std::string_view entry(range.begin(), range.end());
    const size_t equals = entry.find('=');
    const bool named = equals != std::string_view::npos;
    if (!named && entry != text) {
      throw InputError("--max-memory {}: name each pool, as in {}=20GiB,cpu=30GiB, and write decimals with a point",
                       text, device_name(accelerator_backends().front(), 0));
    }
    const std::string pool = named ? pool_name(normalized(entry.substr(0, equals))) : "";
    if (!limits_.emplace(pool, parse_bytes(named ? entry.substr(equals + 1) : entry)).second) {
      throw InputError("--max-memory names the pool {} twice", pool);
    }
  }
}

std::optional<size_t> MemoryLimits::of(const std::string& pool, bool computes) const {
  auto limit = limits_.find(pool);
  if (limit == limits_.end() && computes) limit = limits_.find("");
  if (limit == limits_.end()) return std::nullopt;
  return limit->second;
}

}  // namespace ferrule
