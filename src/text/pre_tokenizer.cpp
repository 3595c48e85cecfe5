#include "text/pre_tokenizer.h"

#include <string>
#include <utility>

#include "text/unicode.h"

namespace ferrule::text {
namespace {

using Sink = PreTokenizer::Sink;
using Step = PreTokenizer::Step;

// What becomes of a delimiter.
enum class Behavior : uint8_t { Removed, Isolated, MergedWithPrevious, MergedWithNext, Contiguous };

Behavior read_behavior(const Component& step) {
  const std::string name = step.text("behavior", "Isolated");
  if (name == "Removed") return Behavior::Removed;
  if (name == "Isolated") return Behavior::Isolated;
  if (name == "MergedWithPrevious") return Behavior::MergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::MergedWithNext;
  if (name == "Contiguous") return Behavior::Contiguous;
  throw step.unsupported(format_text("with the behavior '{}'", name));
}

bool stay_together(Behavior behavior, bool left_is_delimiter, bool right_is_delimiter) {
  switch (behavior) {
    case Behavior::MergedWithPrevious:
      return !left_is_delimiter && right_is_delimiter;
    case Behavior::MergedWithNext:
      return left_is_delimiter && !right_is_delimiter;
    case Behavior::Contiguous:
      return left_is_delimiter == right_is_delimiter;
    default:
      return false;
  }
}

// Matches are the delimiters, or with `invert` the text between them is.
Step split_step(Regex pattern, Behavior behavior, bool invert = false) {
  return [pattern = std::move(pattern), behavior, invert](std::string_view piece, Place place, const Sink& next) {
    size_t begin = 0;
    size_t end = 0;
    bool ends_in_delimiter = false;
    const auto flush = [&] {
      const bool removed = behavior == Behavior::Removed && ends_in_delimiter;
      if (!removed) next(piece.substr(begin, end - begin), begin == 0 ? place : Place::Inside);
      begin = end;
    };
    const auto advance = [&](size_t to, bool is_delimiter) {
      if (to == end) return;
      if (!stay_together(behavior, ends_in_delimiter, is_delimiter)) flush();
      end = to;
      ends_in_delimiter = is_delimiter;
    };
    while (const auto match = pattern.find(piece, end)) {
      advance(match->begin, invert);
      advance(match->end, !invert);
    }
    advance(piece.size(), invert);
    flush();
  };
}

Step prefix_step(std::string prefix, bool only_at_start) {
  return [prefix = std::move(prefix), only_at_start](std::string_view piece, Place place, const Sink& next) {
    const bool wanted = place == Place::Start || (place == Place::Inside && !only_at_start);
    if (wanted && !piece.starts_with(prefix)) {
      next(prefix + std::string(piece), place);
    } else {
      next(piece, place);
    }
  };
}

}  // namespace

PreTokenizer::PreTokenizer(const Json& file) {
  for (const Component& step : Component::steps(file, "pre_tokenizer", "pretokenizers")) add_steps(step);
}

void PreTokenizer::add_steps(const Component& step) {
  const std::string type = step.type();
  if (type == "Split") {
    steps_.push_back(split_step(step.pattern(), read_behavior(step), step.flag("invert", false)));
  } else if (type == "Digits") {
    const bool individual = step.flag("individual_digits", false);
    steps_.push_back(split_step(Regex(R"(\p{N})"), individual ? Behavior::Isolated : Behavior::Contiguous));
  } else if (type == "Punctuation") {
    steps_.push_back(split_step(Regex(R"([\p{P}$+<=>^`|~])"), read_behavior(step)));
  } else if (type == "ByteLevel") {
    if (step.flag("add_prefix_space", true)) steps_.push_back(prefix_step(" ", false));
    if (step.flag("use_regex", true)) steps_.push_back(split_step(Regex(kGpt2Pattern), Behavior::Isolated));
    steps_.emplace_back([](std::string_view piece, Place place, const Sink& next) { next(spell_bytes(piece), place); });
  } else if (type == "Metaspace") {
    const std::string mark = step.text("replacement");
    if (count_characters(mark) != 1) throw step.unsupported("with anything but one character as its replacement");
    const std::string scheme = step.text("prepend_scheme", step.flag("add_prefix_space", true) ? "always" : "never");
    if (scheme != "always" && scheme != "first" && scheme != "never") {
      throw step.unsupported(format_text("with the prepend_scheme '{}'", scheme));
    }
    steps_.emplace_back(
        [mark](std::string_view piece, Place place, const Sink& next) { next(replaced(piece, " ", mark), place); });
    if (scheme != "never") steps_.push_back(prefix_step(mark, scheme == "first"));
    if (step.flag("split", true)) steps_.push_back(split_step(Regex::literal(mark), Behavior::MergedWithNext));
  } else {
    throw step.unsupported();
  }
}

struct PreTokenizer::Pass {
  const Sink& sink;
  GrowthLimit limit;
  std::vector<size_t> bytes;  // that have reached each step, and the sink
};

void PreTokenizer::split(std::string_view text, Place place, const Sink& sink) const {
  Pass pass{sink, {"pre_tokenizer", text.size()}, std::vector<size_t>(steps_.size() + 1)};
  run(0, text, place, pass);
}

void PreTokenizer::run(size_t step, std::string_view piece, Place place, Pass& pass) const {
  if (piece.empty()) return;
  pass.limit.check(pass.bytes[step] += piece.size());
  if (step == steps_.size()) {
    pass.sink(piece, place);
    return;
  }
  const auto next = [&](std::string_view part, Place part_place) { run(step + 1, part, part_place, pass); };
  steps_[step](piece, place, std::cref(next));  // By reference, so that no word costs an allocation.
}

}  // namespace ferrule::text
