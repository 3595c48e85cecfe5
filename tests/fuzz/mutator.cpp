#include "fuzz/mutator.h"

#include <algorithm>
#include <cctype>

#include "core/random.h"

namespace ferrule::fuzz {
namespace {

enum Kind : uint8_t { kNumber, kString, kName, kGroup, kOther };

constexpr std::string_view kEdgeValues = R"(0 1 -1 2 3 7 8 16 32 64 127 128 255 256 4096 4097 65536 1048576 4194303
  1073741824 2147483647 2147483648 4294967296 9223372036854775807 9223372036854775808 -9223372036854775808
  18446744073709551615 0.5 -0.0 1.0 1e-30 1e-45 1e-320 1e38 1e39 1e308 -1e308
  null true false "" "\u0000" "\ud83d\ude00" [] {} [[]] [null] [0] [""] {"":0})";

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_name_letter(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

Kind kind_of(std::string_view piece) {
  if (is_digit(piece[0]) || (piece.size() > 1 && piece[0] == '-' && is_digit(piece[1]))) return kNumber;
  if (is_name_letter(piece[0])) return kName;
  if (piece.size() > 1 && (piece[0] == '"' || piece[0] == '\'')) return kString;
  return piece.size() > 1 && (piece[0] == '[' || piece[0] == '{' || piece[0] == '(') ? kGroup : kOther;
}

size_t piece_length(std::string_view text) {
  size_t at = 1;
  if (text[0] == '"' || text[0] == '\'') {
    while (at < text.size() && text[at] != text[0]) at += text[at] == '\\' ? 2 : 1;
    return at < text.size() ? at + 1 : 1;
  }
  const Kind kind = kind_of(text);
  if (kind != kNumber && kind != kName) return 1;
  const auto continues_number = [&] {
    return at + 1 < text.size() && is_digit(text[at + 1]) && (text[at] == '.' || text[at] == '-');
  };
  while (at < text.size() && (is_name_letter(text[at]) || (kind == kNumber && continues_number()))) ++at;
  return at;
}

// Numbers, strings, names, operators, and each pair of brackets with all that is between them.
std::vector<std::string_view> pieces_of(std::string_view text) {
  std::vector<std::string_view> pieces;
  std::vector<size_t> open;
  for (size_t at = 0, length = 0; at < text.size(); at += length) {
    length = piece_length(text.substr(at));
    const char letter = text[at];
    if (letter == '[' || letter == '{' || letter == '(') {
      open.push_back(at);
    } else if ((letter == ']' || letter == '}' || letter == ')') && !open.empty()) {
      pieces.push_back(text.substr(open.back(), at + 1 - open.back()));
      open.pop_back();
    } else if (letter != ' ' && letter != '\n' && letter != ',' && letter != ':') {
      pieces.push_back(text.substr(at, length));
    }
  }
  return pieces;
}

std::string_view line_around(std::string_view text, size_t at) {
  const size_t begin = at == 0 ? 0 : text.rfind('\n', at - 1) + 1;
  return text.substr(begin, std::min(text.find('\n', at), text.size() - 1) + 1 - begin);
}

}  // namespace

class Mutator::Dice {
 public:
  explicit Dice(uint64_t seed) : key_(random_bits(seed, 0)) {}

  size_t below(size_t bound) { return random_bits(key_, position_++) % bound; }
  template <class List>
  const auto& among(const List& list) {
    return list[below(list.size())];
  }

 private:
  uint64_t key_;
  uint64_t position_ = 0;
};

Mutator::Mutator(const Target& target) {
  const auto learn = [&](std::string_view piece) {
    auto& known = pieces_[kind_of(piece)];
    if (piece.size() < 400 && std::ranges::find(known, piece) == known.end()) known.emplace_back(piece);
  };
  for (const std::string& word : words_in(kEdgeValues)) learn(word);
  for (const std::string& word : target.words) learn(word);
  for (const std::string& seed : target.seeds) {
    for (const std::string_view piece : pieces_of(seed)) learn(piece);
    for (size_t at = 0; at < seed.size(); at += lines_.back().size()) lines_.emplace_back(line_around(seed, at));
  }
}

std::string Mutator::mutated(std::string text, uint64_t seed) const {
  Dice dice(seed);
  do {
    mutate(text, dice);
  } while (dice.below(3) == 0);
  return text;
}

void Mutator::mutate(std::string& text, Dice& dice) const {
  const std::vector<std::string_view> pieces = pieces_of(text);
  if (pieces.empty()) {
    text += dice.among(lines_);
    return;
  }
  const auto replace = [&](std::string_view part, const std::string& replacement) {
    text.replace(static_cast<size_t>(part.data() - text.data()), part.size(), replacement);
  };
  const auto repeat = [&](std::string_view part, std::string_view separator) {
    std::string copies(part);
    for (size_t count = size_t{1} << dice.below(7); count > 0 && copies.size() < 4096; --count) {
      copies.append(separator).append(part);
    }
    replace(part, copies);
  };
  // Numbers are few among the pieces, but a new one seldom changes the path taken, so coverage will not lead to them.
  std::string_view piece = dice.among(pieces);
  for (int tries = dice.below(3) == 0 ? 16 : 0; tries > 0 && kind_of(piece) != kNumber; --tries) {
    piece = dice.among(pieces);
  }
  const std::string_view line = line_around(text, static_cast<size_t>(piece.data() - text.data()));
  switch (dice.below(12)) {
    case 0:
      return replace(line, "");
    case 1:
      return replace(line.substr(0, 0), dice.among(lines_));
    case 2:
      return dice.below(2) == 0 ? repeat(line, "") : repeat(piece, ",");
    case 3:
      return replace(piece, std::string(dice.among(pieces)));
    case 4:
      return replace(piece, "[" + std::string(piece) + "]");
    case 5:
    case 6:
      return replace(piece, dice.among(dice.among(pieces_)));
    default:
      return replace(piece, dice.among(pieces_[kind_of(piece)]));
  }
}

}  // namespace ferrule::fuzz
