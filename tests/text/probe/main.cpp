// Answers one JSON request a line for tests/oracle/test_constraints.py: compiles a constraint, then follows the given
// `texts` through it, and takes `walks` random walks under its masks. Or it only parses the reply in `parse`.
#include <algorithm>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "../parsed_reply.h"
#include "core/error.h"
#include "core/stopwatch.h"
#include "text/constraints.h"

namespace ferrule {
namespace {

constexpr size_t kMaxWalkTokens = 3000;

struct Model {
  explicit Model(const std::string& folder)
      : tokenizer(Tokenizer::load(folder)),
        stop(tokenizer.eos_id().value()),
        size(static_cast<int32_t>(tokenizer.size()) + 3),  // spare rows
        compiler(tokenizer, size, {&stop, 1}) {}

  Tokenizer tokenizer;
  int32_t stop;
  int32_t size;
  GrammarCompiler compiler;
};

GrammarSource source_of(const Json& request, const ReplyShape& shape) {
  if (request.contains("tools")) {
    const CallChoice choice = {.name = request.value("name", ""),
                               .required = request.value("required", true),
                               .parallel = request.value("parallel", true),
                               .answer_schema = request.contains("schema") ? &request["schema"] : nullptr};
    return constrain_to_calls(request["tools"], choice, shape);
  }
  if (request.contains("regex")) return constrain_to_regex(request["regex"], shape);
  if (request.contains("ebnf")) return constrain_to_ebnf(request["ebnf"], shape);
  return constrain_to_schema(request.at("schema"), shape);
}

class Follower {
 public:
  Follower(const Model& model, const Grammar& grammar) : matcher_(grammar), mask_((model.size + 31) / 32) {}

  void look() {
    const Stopwatch watch;
    matcher_.fill_mask(mask_);
    seconds.push_back(watch.seconds());
  }
  bool allows(int32_t id) const { return (mask_[id / 32] >> (id % 32) & 1) != 0; }
  bool accept(int32_t id) {
    if (matcher_.accept(id) != allows(id)) throw Error("the mask and accept() disagree on token {}", id);
    return allows(id);
  }

  std::vector<double> seconds;

 private:
  GrammarMatcher matcher_;
  std::vector<uint32_t> mask_;
};

Json follow(const Model& model, const Grammar& grammar, const std::string& text) {
  Follower follower(model, grammar);
  std::vector<int32_t> ids = model.tokenizer.encode_continuation(text);
  ids.push_back(model.stop);
  const bool accepted = std::ranges::all_of(ids, [&](int32_t id) { return follower.look(), follower.accept(id); });
  return {{"accepted", accepted}, {"mask_seconds", follower.seconds}};
}

// Half of the steps go to `favoured` tokens, which close things, so that walks end. Empty if this one did not.
std::optional<std::string> walk(const Model& model, const Grammar& grammar, const std::vector<int32_t>& favoured,
                                std::mt19937& random) {
  Follower follower(model, grammar);
  std::vector<int32_t> ids;
  while (ids.size() < kMaxWalkTokens) {
    follower.look();
    if (const auto stray = static_cast<int32_t>(random() % model.size); !follower.allows(stray)) follower.accept(stray);
    std::vector<int32_t> allowed;
    if (random() % 2 == 0) {
      std::ranges::copy_if(favoured, std::back_inserter(allowed), [&](int32_t id) { return follower.allows(id); });
    }
    if (allowed.empty()) {
      for (int32_t id = 0; id < model.size; ++id) {
        if (follower.allows(id)) allowed.push_back(id);
      }
    }
    const int32_t id = allowed[random() % allowed.size()];
    follower.accept(id);
    if (id == model.stop) return model.tokenizer.decode(ids);
    ids.push_back(id);
  }
  return std::nullopt;
}

Json parsed(const Json& request, const ReplyShape& shape, const std::vector<std::string>& parts) {
  const testing::ParsedReply reply = testing::parse_reply(shape, request.value("tools", Json()), parts);
  return {
      {"reasoning", reply.reasoning}, {"content", reply.content}, {"calls", reply.calls}, {"cut_off", reply.cut_off}};
}

Json answer(const Json& request, Model& model) {
  const ReplyShape shape = {
      .format = parse_call_format(request.value("format", "none")),
      .starts_in_reasoning = request.value("starts_in_reasoning", false),
      .may_reason = request.value("may_reason", false),
      .answer_is_constrained = request.contains("schema") || request.contains("regex") || request.contains("ebnf")};
  if (request.contains("parse")) return parsed(request, shape, request["parse"].get<std::vector<std::string>>());
  Stopwatch watch;
  const GrammarSource source = source_of(request, shape);
  Json reply = {{"rule_bytes", source.size()}, {"rule_seconds", watch.lap()}};
  const auto grammar = model.compiler.compile(source);
  reply["compile_seconds"] = watch.lap();

  reply["texts"] = reply["walks"] = Json::array();
  for (const Json& text : request.value("texts", Json::array()))
    reply["texts"].push_back(follow(model, *grammar, text));
  std::mt19937 random(1);
  for (int count = request.value("walks", 0); count > 0; --count) {
    const auto text = walk(model, *grammar, request.at("favoured").get<std::vector<int32_t>>(), random);
    if (!text) continue;
    reply["walks"].push_back(parsed(request, shape, {*text}));
    reply["walks"].back()["text"] = *text;
  }
  return reply;
}

void serve() {
  std::map<std::string, Model> models;
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      const Json request = Json::parse(line);
      const std::string folder = request.at("model");
      reply = answer(request, models.try_emplace(folder, folder).first->second);
    } catch (const InputError& error) {
      reply = {{"error", error.what()}};
    }
    std::cout << json_text(reply) << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace ferrule

int main() {
  try {
    ferrule::serve();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
