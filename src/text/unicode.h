#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

// Except where a function says otherwise, text is valid UTF-8.
namespace ferrule::text {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

// The length of the longest prefix of any bytes that is valid UTF-8.
size_t valid_utf8_length(std::string_view bytes);
// Appends any bytes to `text`, with U+FFFD for each ill-formed sequence. Stops at a character that more bytes
// could complete, and returns how many it used.
size_t append_repaired(std::string& text, std::string_view bytes);
std::string_view without_byte_order_mark(std::string_view bytes);

constexpr bool is_continuation_byte(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }
// The character that starts at `at`, and the one that ends there. Empty at the text's edge.
std::string_view character_at(std::string_view text, size_t at);
std::string_view character_before(std::string_view text, size_t at);
// The longest start of the text, within `bytes`, that ends between characters.
std::string_view whole_characters(std::string_view text, size_t bytes);
size_t count_characters(std::string_view text);
char32_t code_point(std::string_view character);
void append_code_point(std::string& text, char32_t code);

// Unicode's White_Space property.
bool is_white_space(char32_t code);
// The white space of JSON and of markup.
constexpr std::string_view kBlank = " \t\r\n";
constexpr std::string_view without_trailing_blank(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}
constexpr std::string_view without_leading_blank(std::string_view text) {
  const size_t first = text.find_first_not_of(kBlank);
  return text.substr(first == std::string_view::npos ? text.size() : first);
}
constexpr std::string_view without_outer_blank(std::string_view text) {
  return without_trailing_blank(without_leading_blank(text));
}

enum class NormalForm : uint8_t { NFC, NFD, NFKC, NFKD };
std::string normalized(std::string_view text, NormalForm form);

std::string replaced(std::string_view text, std::string_view pattern, std::string_view replacement);

// Byte-level BPE spells each byte as a printable character.
std::string spell_bytes(std::string_view bytes);
// The bytes that a token spells, or the token itself if it has other characters.
std::string unspell_bytes(std::string_view token);

}  // namespace ferrule::text
