#include "server/prompt_ids.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/api_error.h"
#include "text/unicode.h"

namespace ferrule::server {

int64_t context_of(const ModelPool& pool, const ServedModel& model) {
  const Json status = pool.status();
  for (const Json& entry : status.at("models")) {
    const auto id = entry.at("id").get<std::string>();
    const auto is_this_profile = [&](const Json& name) { return id + ':' + name.get<std::string>() == model.id; };
    if (id == model.id || std::ranges::any_of(entry.at("profiles"), is_this_profile))
      return entry.at("context").get<int64_t>();
  }
  return model.context;
}

void refuse_if_plainly_too_long(const ModelPool& pool, const ServedModel& model,
                                std::span<const std::string_view> texts) {
  constexpr int64_t kSliceBytes = int64_t{64} << 10;
  constexpr int64_t kUsualTokenBytes = 6;
  int64_t bytes = 0;
  for (const std::string_view text : texts) bytes += std::ssize(text);
  // What may well fit is not worth encoding twice.
  if (bytes <= std::max(4 * kSliceBytes, kUsualTokenBytes * model.context)) return;
  int64_t tokens = 0;
  int64_t done = 0;
  for (std::string_view rest : texts) {
    while (!rest.empty()) {
      const std::string_view slice = text::whole_characters(rest, kSliceBytes);
      rest.remove_prefix(slice.size());
      tokens += std::ssize(model.tokenizer->encode_continuation(slice));
      done += std::ssize(slice);
      // Cuts add a few tokens, which the factor more than covers.
      if (tokens > 2 * model.context) throw ApiError::overflow(tokens * bytes / done, context_of(pool, model));
    }
  }
}

Prompt encode_prompt(const ModelPool& pool, const ServedModel& model, std::string_view text, bool add_special_tokens) {
  refuse_if_plainly_too_long(pool, model, {&text, 1});
  return model.tokenizer->encode(text, add_special_tokens);
}

std::vector<Prompt> read_prompts(const ModelPool& pool, const ServedModel& model, const Fields& body, const char* name,
                                 size_t most) {
  std::vector<Prompt> prompts;
  const auto add = [&](const Json& item) {
    if (!item.is_string() && !item.is_array()) body.refuse(name, "must be a string or token ids, or a list of either");
    prompts.push_back(item.is_string() ? encode_prompt(pool, model, item.get_ref<const std::string&>(), true)
                                       : body.token_ids(name, item, model.vocab_size));
    if (prompts.back().empty()) body.refuse(name, "must not be empty");
  };
  const Json& value = body.required(name);
  if (!value.is_array() || value.empty() || value.front().is_number()) {
    add(value);
  } else {
    if (value.size() > most) body.refuse(name, format_text("may have at most {} items", most));
    for (const Json& item : value) add(item);
  }
  return prompts;
}

}  // namespace ferrule::server
