#include "data/text_reader.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "text/unicode.h"

namespace ferrule::data {

TextReader::TextReader(std::string name, ReadBytes read, const std::string& encoding)
    : name_(std::move(name)), decoder_(name_, std::move(read), encoding) {}

TextReader::TextReader(std::string_view text) : TextReader("", [](std::span<char>) { return size_t{0}; }, "") {
  held_ = text;
}

bool TextReader::refill() {
  held_.erase(0, std::exchange(at_, 0));
  for (const size_t before = held_.size(); held_.size() == before;) {
    const std::optional<std::string> piece = decoder_.next();
    if (!piece && decoder_.failed()) {
      throw InputError("{}: not {}; the file is damaged, or needs another --encoding",
                       place(line_ + std::ranges::count(held_, '\n')), decoder_.encoding());
    }
    if (!piece) return false;
    if (!after_return_ && piece->find('\r') == std::string::npos) {
      held_ += *piece;
      continue;
    }
    for (const char byte : *piece) {
      if (std::exchange(after_return_, byte == '\r') && byte == '\n') continue;
      held_ += after_return_ ? '\n' : byte;
    }
  }
  return true;
}

std::string_view TextReader::ahead(size_t bytes) {
  for (bool more = true; more && held_.size() - at_ < bytes;) more = refill();
  return std::string_view(held_).substr(at_);
}

void TextReader::skip(size_t bytes) {
  line_ += std::ranges::count(std::string_view(held_).substr(at_, bytes), '\n');
  at_ += bytes;
}

size_t TextReader::read_line(std::string& text, size_t kept, size_t counted) {
  const size_t before = text.size();
  size_t bytes = 0;
  for (bool ended = false; !ended && bytes <= counted && peek() != kEnd;) {
    const size_t end = held_.find('\n', at_);
    ended = end != std::string::npos;
    const size_t count = (ended ? end + 1 : held_.size()) - at_;
    bytes += count;
    if (before + bytes <= kept) text.append(held_, at_, count);
    at_ += count;
    line_ += ended ? 1 : 0;
  }
  return bytes;
}

std::string TextReader::place(size_t line) const { return format_text("{} line {}", name_, line); }

void check_utf8(std::string_view text) {
  if (text::valid_utf8_length(text) < text.size())
    throw InputError("not UTF-8; save the file as UTF-8, or name its encoding, as in --encoding cp1252");
}

}  // namespace ferrule::data
