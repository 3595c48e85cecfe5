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
  return limit->second - std::min(limit->second, set_aside(pool));
}

void MemoryLimits::merge(const std::string& device, const std::string& pool) {
  const auto own = limits_.extract(device);
  if (!own) return;
  size_t& limit = limits_.try_emplace(pool, own.mapped()).first->second;
  limit = std::min(limit, own.mapped());
}

DescribedNode parse_node(std::string_view text) {
  constexpr size_t kGiB = size_t{1} << 30;
  const size_t colon = text.find(':');
  const size_t bytes = parse_bytes(text.substr(0, colon));
  if (colon == std::string_view::npos) return {bytes};
  const std::string kind = normalized(text.substr(colon + 1));
  // Metal's recommended working set, unless its owner has raised that.
  if (kind == "mac") return {bytes > 32 * kGiB ? bytes / 4 * 3 : bytes / 3 * 2, true};
  // The system keeps what a server leaves it by default.
  if (kind == "shared") return {bytes - std::min(bytes, 64 * kGiB) / 8, true};
  throw InputError("--nodes {}: write SIZE, SIZE:mac, or SIZE:shared for another GPU that shares the RAM", text);
}

}  // namespace ferrule
