#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/component.h"

namespace ferrule::text {

// In an escaped text, no added token starts at the character after this one, and two of them stand for one. It is
// U+FDD1, which Unicode keeps for a program's own use.
constexpr std::string_view kEscape = "\xEF\xB7\x91";
std::string unescaped(std::string_view text);

// A token that is cut out of the text whole, before BPE.
struct AddedToken {
  std::string content;
  std::optional<int64_t> id;
  bool single_word = false;  // only where no letter or digit touches it
  bool lstrip = false;       // takes the white space to its left
  bool rstrip = false;
  bool normalized = false;  // looked for after normalization
  bool special = false;     // steers the model, and is no part of any text

  static AddedToken read(const Component& entry);
};

// Finds added tokens: the leftmost, and of those the longest.
class AddedTokenFinder {
 public:
  using TextSink = std::function<void(std::string_view text, Place place)>;

  void add(std::string_view spelling, const AddedToken& token, int32_t id);
  // Appends the tokens to `ids`, and hands the text between them to `sink`, in order.
  void split(std::string_view text, Place place, bool escaped, std::vector<int32_t>& ids, const TextSink& sink) const;
  // The same text with kEscape before each of these tokens, and before each kEscape of its own.
  std::string escape(std::string_view text) const;

 private:
  struct Ending {
    int32_t id;
    size_t length;
    bool single_word;
    bool lstrip;
    bool rstrip;
  };

  const Ending* longest_prefix(std::string_view text) const;

  // A trie over bytes. Node 0 is the root, and an edge's key is its node times 256 plus its byte.
  std::unordered_map<size_t, size_t> edges_;
  std::unordered_map<size_t, Ending> endings_;
  std::bitset<256> first_bytes_;
};

}  // namespace ferrule::text
