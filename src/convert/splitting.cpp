#include "convert/splitting.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "text/component.h"
#include "text/pre_tokenizer.h"
#include "text/unicode.h"

namespace ferrule {
namespace {

using text::Component;
using text::kGpt2Pattern;

constexpr const char* kSpaceMark = "\xE2\x96\x81";
constexpr const char* kDigit = R"(\p{N})";

struct NamedRule {
  const char* name;
  std::vector<std::string> patterns;   // applied in turn
  std::optional<bool> ignores_merges;  // empty where vocabularies come from tiktoken, for which it changes nothing
};

std::vector<NamedRule> named_rules() {
  const std::string contraction = R"((?i:'s|'t|'re|'ve|'m|'ll|'d))";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const auto rest = [](const char* digits, const char* after_signs) {
    return format_text(R"(|\p{{N}}{}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{}]*|\s*[\r\n]+|\s+(?!\S)|\s+)", digits, after_signs);
  };
  const std::string words = contraction + '|' + lead + R"(\p{L}+)";
  const auto cased_words = [&](const std::string& ending) {
    return format_text("{0}{1}*{2}+{3}|{0}{1}+{2}*{3}", lead, upper, lower, ending);
  };
  return {{"gpt-2", {kGpt2Pattern}, false},
          {"smollm", {kDigit, kGpt2Pattern}, false},
          {"qwen2", {words + rest("", "")}, false},
          {"llama-bpe", {words + rest("{1,3}", "")}, true},
          {"smaug-bpe", {words + rest("{1,3}", "")}, false},
          {"tekken", {cased_words("") + rest("", "/")}},
          {"gpt-4o", {cased_words(contraction + '?') + rest("{1,3}", "/")}}};
}

[[noreturn]] void refuse(const char* role, const Component& step) {
  throw InputError("llama.cpp has no {} like {}", role, json_text(step.json()).substr(0, 300));
}

// The patterns above leave no text between their matches, so keeping only the matches is the same as isolating them.
bool isolates_matches(const Component& split) {
  const std::string behavior = split.text("behavior", "Isolated");
  return split.child("pattern").has("Regex") &&
         (behavior == "Isolated" || (behavior == "Removed" && split.flag("invert", false)));
}

bool matches_space(const Component& step) { return step.child("pattern").text("String", "") == " "; }

}  // namespace

std::string gguf_pre_tokenizer_name(const Json& tokenizer) {
  // llama.cpp takes text to be in NFC already, as nearly all is.
  for (const Component& step : Component::steps(tokenizer, "normalizer", "normalizers")) {
    if (step.type() != "NFC") refuse("normalizer", step);
  }
  std::vector<std::string> patterns;
  bool spells_bytes = false;
  for (const Component& step : Component::steps(tokenizer, "pre_tokenizer", "pretokenizers")) {
    if (spells_bytes) refuse("pre_tokenizer after ByteLevel", step);
    if (step.type() == "ByteLevel" && !step.flag("add_prefix_space", true)) {
      spells_bytes = true;
      if (step.flag("use_regex", true)) patterns.emplace_back(kGpt2Pattern);
    } else if (step.type() == "Digits" && step.flag("individual_digits", false)) {
      patterns.emplace_back(kDigit);
    } else if (step.type() == "Split" && isolates_matches(step)) {
      patterns.push_back(text::replaced(text::replaced(step.child("pattern").text("Regex"), "\r", "\\r"), "\n", "\\n"));
    } else {
      refuse("pre_tokenizer", step);
    }
  }
  if (!spells_bytes) throw InputError("it has neither a ByteLevel pre_tokenizer nor byte_fallback");

  const bool ignores_merges = Component(tokenizer, "file").child("model").flag("ignore_merges", false);
  std::string known;
  for (const NamedRule& rule : named_rules()) {
    if (rule.patterns == patterns && rule.ignores_merges.value_or(ignores_merges) == ignores_merges) return rule.name;
    known.append(known.empty() ? "" : ", ").append(rule.name);
  }
  throw InputError("its pre_tokenizer splits by {}{}, which is none of the rules {}",
                   json_text(patterns).substr(0, 400), ignores_merges ? " with ignore_merges" : "", known);
}

bool gguf_adds_space_prefix(const Json& tokenizer) {
  bool marks_spaces = false;
  bool adds_prefix = false;
  for (const Component& step : Component::steps(tokenizer, "normalizer", "normalizers")) {
    if (step.type() == "Prepend" && step.text("prepend") == kSpaceMark) {
      adds_prefix = true;
    } else if (step.type() == "Replace" && matches_space(step) && step.text("content") == kSpaceMark) {
      marks_spaces = true;
    } else {
      refuse("normalizer", step);
    }
  }
  for (const Component& step : Component::steps(tokenizer, "pre_tokenizer", "pretokenizers")) {
    if (step.type() == "Metaspace" && step.text("replacement") == kSpaceMark && !step.flag("split", true)) {
      marks_spaces = true;
      adds_prefix |= step.text("prepend_scheme", step.flag("add_prefix_space", true) ? "always" : "never") != "never";
    } else if (step.type() != "Split" || !marks_spaces || !matches_space(step)) {  // that one finds no space left
      refuse("pre_tokenizer", step);
    }
  }
  if (!marks_spaces) throw InputError("it has byte_fallback, but does not spell spaces as {}", kSpaceMark);
  return adds_prefix;
}

}  // namespace ferrule
