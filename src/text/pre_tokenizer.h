#pragma once

#include <cstddef>
#include <functional>
#include <string_view>
#include <vector>

#include "text/component.h"

namespace ferrule::text {

// How the ByteLevel step splits words.
constexpr const char* kGpt2Pattern = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Splits text into the words that BPE encodes one by one.
class PreTokenizer {
 public:
  using Sink = std::function<void(std::string_view piece, Place place)>;
  using Step = std::function<void(std::string_view piece, Place place, const Sink& next)>;

  explicit PreTokenizer(const Json& file);

  // Hands each word to `sink`, in order. None is empty.
  void split(std::string_view text, Place place, const Sink& sink) const;

 private:
  struct Pass;

  void add_steps(const Component& step);
  void run(size_t step, std::string_view piece, Place place, Pass& pass) const;

  std::vector<Step> steps_;
};

}  // namespace ferrule::text
