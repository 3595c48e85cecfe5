#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

namespace ferrule::text {
namespace {

struct Scan {
  size_t length;  // of the character, or of the part of one that is well formed so far
  bool complete;
};

bool is_lead_byte(uint8_t byte) { return byte >= 0xC2 && byte <= 0xF4; }

size_t length_from_lead(uint8_t lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xE0) return 2;
  return lead < 0xF0 ? 3 : 4;
}

Scan scan_character(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (!is_lead_byte(lead)) return {1, lead < 0x80};
  // The second byte's range rules out overlong forms, surrogates and code points past U+10FFFF.
  uint8_t low = 0x80;
  uint8_t high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;
  const size_t length = length_from_lead(lead);
  for (size_t at = 1; at < length; ++at) {
    if (at == bytes.size() || static_cast<uint8_t>(bytes[at]) < low || static_cast<uint8_t>(bytes[at]) > high) {
      return {at, false};
    }
    low = 0x80;
    high = 0xBF;
  }
  return {length, true};
}

struct ByteAlphabet {
  std::array<char32_t, 256> code_of_byte{};
  std::array<int16_t, 256 + 68> byte_of_code{};
};

constexpr ByteAlphabet kByteAlphabet = [] {
  ByteAlphabet alphabet;
  alphabet.byte_of_code.fill(-1);
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    alphabet.code_of_byte[byte] = printable ? byte : spare++;
    alphabet.byte_of_code[alphabet.code_of_byte[byte]] = static_cast<int16_t>(byte);
  }
  return alphabet;
}();

// utf8proc's own reordering is quadratic in a run of combining marks.
void order_combining_marks(std::vector<utf8proc_int32_t>& codes) {
  const auto rank = [](utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; };
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::find_if(run, codes.end(), [&](auto code) { return rank(code) == 0; });
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, rank);
    run = end == run ? end + 1 : end;
  }
}

}  // namespace

size_t valid_utf8_length(std::string_view bytes) {
  size_t at = 0;
  while (at < bytes.size()) {
    const Scan scan = scan_character(bytes.substr(at));
    if (!scan.complete) break;
    at += scan.length;
  }
  return at;
}

size_t append_repaired(std::string& text, std::string_view bytes) {
  size_t at = 0;
  while (at < bytes.size()) {
    const Scan scan = scan_character(bytes.substr(at));
    if (!scan.complete && at + scan.length == bytes.size() && is_lead_byte(static_cast<uint8_t>(bytes[at]))) break;
    text += scan.complete ? bytes.substr(at, scan.length) : kReplacementCharacter;
    at += scan.length;
  }
  return at;
}

std::string_view without_byte_order_mark(std::string_view bytes) {
  return bytes.substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

std::string_view character_at(std::string_view text, size_t at) {
  return at < text.size() ? text.substr(at, length_from_lead(static_cast<uint8_t>(text[at]))) : std::string_view();
}

std::string_view character_before(std::string_view text, size_t at) {
  size_t start = at > 0 ? at - 1 : 0;
  while (start > 0 && is_continuation_byte(text[start])) --start;
  return text.substr(start, at - start);
}

std::string_view whole_characters(std::string_view text, size_t bytes) {
  while (bytes > 1 && bytes < text.size() && is_continuation_byte(text[bytes])) --bytes;
  return text.substr(0, bytes);
}

size_t count_characters(std::string_view text) {
  return text.size() - static_cast<size_t>(std::ranges::count_if(text, is_continuation_byte));
}

char32_t code_point(std::string_view character) {
  char32_t code = static_cast<uint8_t>(character[0]);
  if (character.size() > 1) code &= 0x7FU >> character.size();
  for (const char byte : character.substr(1)) code = code << 6 | (static_cast<uint8_t>(byte) & 0x3FU);
  return code;
}

void append_code_point(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), static_cast<size_t>(length));
}

bool is_white_space(char32_t code) {
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == 0x85 || category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

std::string normalized(std::string_view text, NormalForm form) {
  // NFC changes nothing below U+0300, and no form changes ASCII.
  const uint8_t first_affected_byte = form == NormalForm::NFC ? 0xCC : 0x80;
  if (std::ranges::all_of(text, [&](char byte) { return static_cast<uint8_t>(byte) < first_affected_byte; })) {
    return std::string(text);
  }
  const bool compose = form == NormalForm::NFC || form == NormalForm::NFKC;
  const bool compatible = form == NormalForm::NFKC || form == NormalForm::NFKD;
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | (compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) | (compatible ? UTF8PROC_COMPAT : 0));

  std::vector<utf8proc_int32_t> codes;
  std::array<utf8proc_int32_t, 18> parts{};  // U+FDFA has the longest decomposition
  for (size_t at = 0; at < text.size();) {
    const std::string_view character = character_at(text, at);
    at += character.size();
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code_point(character)), parts.data(),
                                               parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  order_combining_marks(codes);
  codes.resize(static_cast<size_t>(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options)));

  std::string result;
  result.reserve(text.size());
  for (const auto code : codes) append_code_point(result, static_cast<char32_t>(code));
  return result;
}

std::string replaced(std::string_view text, std::string_view pattern, std::string_view replacement) {
  std::string result;
  size_t done = 0;
  for (size_t at = 0; !pattern.empty() && (at = text.find(pattern, done)) != std::string_view::npos;) {
    result.append(text, done, at - done).append(replacement);
    done = at + pattern.size();
  }
  return result.append(text, done);
}

std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) append_code_point(spelling, kByteAlphabet.code_of_byte[static_cast<uint8_t>(byte)]);
  return spelling;
}

std::string unspell_bytes(std::string_view token) {
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    const std::string_view character = character_at(token, at);
    at += character.size();
    const char32_t code = code_point(character);
    if (code >= kByteAlphabet.byte_of_code.size() || kByteAlphabet.byte_of_code[code] < 0) return std::string(token);
    bytes += static_cast<char>(kByteAlphabet.byte_of_code[code]);
  }
  return bytes;
}

}  // namespace ferrule::text
