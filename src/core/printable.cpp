#include "core/printable.h"

#include <algorithm>

#include "core/error.h"

namespace ferrule {
namespace {

constexpr size_t kLongestWord = 400;
constexpr size_t kLongestLine = 1600;
constexpr size_t kLongestMessage = 8000;

bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

// The bytes of the first character, or 0 if it is not to be shown.
size_t shown_bytes(std::string_view text) {
  const auto first = static_cast<unsigned char>(text.front());
  if (first < 0x80) return (first >= ' ' && first != 0x7F) || first == '\n' || first == '\t' ? 1 : 0;
  const size_t size = first >= 0xF0 ? 4 : first >= 0xE0 ? 3 : 2;
  if (first < 0xC2 || first > 0xF4 || size > text.size()) return 0;
  char32_t code = first & (0x7F >> size);
  for (const char byte : text.substr(1, size - 1)) {
    if (!continues_character(byte)) return 0;
    code = code << 6 | (byte & 0x3F);
  }
  const char32_t lowest = size == 4 ? 0x10000 : size == 3 ? 0x800 : 0xA0;  // below 0xA0 are the C1 controls
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  const bool reorders = (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return code < lowest || code > 0x10FFFF || is_surrogate || reorders ? 0 : size;
}

// A message starts with the place of a fault and ends with its cure, so the middle goes.
std::string shortened(std::string_view text, size_t longest) {
  if (text.size() <= longest) return std::string(text);
  size_t head = longest / 2 - 2;
  size_t tail = text.size() - head;
  while (head > 0 && continues_character(text[head])) --head;
  while (tail < text.size() && continues_character(text[tail])) ++tail;
  return format_text("{}...{}", text.substr(0, head), text.substr(tail));
}

std::string with_short_parts(std::string_view text, std::string_view separators, size_t longest) {
  std::string result;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(separators), text.size());
    result.append(shortened(text.substr(0, end), longest)).append(text.substr(end, 1));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return result;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const size_t size = shown_bytes(text);
    if (size == 0) shown += format_text("\\x{:02x}", static_cast<unsigned char>(text.front()));
    shown += text.substr(0, size);
    text.remove_prefix(std::max<size_t>(size, 1));
  }
  return shown;
}

std::string printable_message(std::string_view text) {
  const std::string shown = printable(shortened(text, 8 * kLongestMessage));
  return shortened(with_short_parts(with_short_parts(shown, " \n", kLongestWord), "\n", kLongestLine), kLongestMessage);
}

}  // namespace ferrule
