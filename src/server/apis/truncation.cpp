#include "server/apis/truncation.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "server/api_error.h"
#include "server/prompt.h"

namespace ferrule::server {
namespace {

bool fits(const ModelPool& pool, const ServedModel& model, Chat chat, int64_t most_tokens) {
  try {
    refuse_if_plainly_too_long(pool, model, shown_texts(chat));
  } catch (const ApiError&) {
    return false;
  }
  return std::ssize(chat_tokens(model, std::move(chat))) <= most_tokens;
}

}  // namespace

void truncate_to_fit(const Query& query, const ServedModel& model, Chat& chat, int64_t max_tokens) {
  std::vector<int64_t> starts;  // of turns
  for (int64_t index = 0; index < std::ssize(chat.messages); ++index) {
    const std::string& role = chat.messages[index].role;
    if (role != "tool" && (role != "system" || !starts.empty())) starts.push_back(index);
  }
  if (starts.size() < 2) return;
  const auto from = [&](int64_t start) {
    Chat shorter = chat;
    shorter.messages.erase(shorter.messages.begin() + starts.front(), shorter.messages.begin() + start);
    return shorter;
  };
  ModelPool& pool = query.service.pool;
  // Memory may hold a shorter context than the config allows, which only the plan of a worker tells.
  query.await(*pool.plan(model.id));
  const int64_t context = context_of(pool, model);
  const int64_t most_tokens = context - std::min(max_tokens, context / 4);
  const auto too_long = [&](int64_t start) { return !fits(pool, model, from(start), most_tokens); };
  if (too_long(starts.front())) chat = from(*std::partition_point(starts.begin() + 1, starts.end() - 1, too_long));
}

}  // namespace ferrule::server
