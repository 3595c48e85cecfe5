#include "server/scripted_pool.h"

#include <nlohmann/json.hpp>

#include "core/files.h"
#include "support/scratch_folder.h"
#include "text/chat/encoder.h"
#include "text/reply/markup.h"
#include "text/tiny_tokenizer.h"

namespace ferrule::testing {
namespace {

constexpr const char* kTemplate =
    "{% if tools %}[tools {{ tools | map(attribute='function.name') | join(',') }}]{% endif %}"
    "{% for m in messages %}[{{ m.role }}{% if m.name %} {{ m.name }}{% endif %}]"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant{{ mood }}{{ reasoning_effort }}]"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}";

}  // namespace

class ScriptedPool::ScriptedTicket final : public Ticket {
 public:
  ScriptedTicket(ScriptedPool& pool, std::vector<Order> orders)
      : pool_(pool), orders_(std::move(orders)), made_(orders_.size()), ended_(orders_.size()) {}

  ~ScriptedTicket() override {
    const std::lock_guard lock(pool_.mutex_);
    --pool_.tickets_;
    pool_.changed_.notify_all();
  }

  bool await_acceptance(Duration patience) override {
    std::unique_lock lock(pool_.mutex_);
    if (!pool_.changed_.wait_for(lock, patience, [&] { return pool_.script_.accepts; })) return false;
    for (const Order& order : orders_) {
      if (std::ssize(order.request.prompt) < kContext) continue;
      ServeError error(ServeError::Kind::ContextOverflow, "too long");
      error.prompt_tokens = std::ssize(order.request.prompt);
      error.context = kContext;
      throw ServeError(error);
    }
    return true;
  }

  std::vector<Update> next(Duration patience) override {
    if (!await_acceptance(patience)) return {};
    std::unique_lock lock(pool_.mutex_);
    const Script& script = pool_.script_;
    std::vector<Update> updates;
    for (int round = 0; round < 3; ++round) {
      for (size_t index = 0; index < orders_.size(); ++index) {
        if (!ended_[index] && made_[index] < script.pause_after) updates.push_back(step(index, script));
      }
    }
    if (updates.empty() && script.failure) throw ServeError(*script.failure);
    if (updates.empty()) pool_.changed_.wait_for(lock, patience);
    return updates;
  }

  void cancel(size_t order) override { ended_.at(order) = true; }

 private:
  Update step(size_t index, const Script& script) {
    const GenerationRequest& request = orders_[index].request;
    const std::string& text = request.generated.empty() ? script.answer : script.sequel;
    const size_t place = made_[index]++;
    Update update{.request = index, .cached_tokens = kCachedTokens};
    if (request.embed) {
      update.ending = Ending::Embedded;
      update.embedding = {0.36F, 0.48F, 0.8F};
    } else if (place == text.size()) {
      update.token = {kEndOfTurn, -1};
      update.ending = Ending::StopToken;
    } else {
      update.token = {static_cast<uint8_t>(text[place]), -0.5F};
      for (int rank = 0; rank < request.alternatives; ++rank) update.alternatives.push_back({'A' + rank, -2});
      if (std::cmp_greater_equal(request.generated.size() + place + 1, request.max_tokens)) {
        update.ending = Ending::MaxTokens;
      }
    }
    ended_[index] = update.ending.has_value();
    return update;
  }

  ScriptedPool& pool_;
  std::vector<Order> orders_;
  std::vector<size_t> made_;
  std::vector<bool> ended_;
};

ScriptedPool::ScriptedPool() {
  const ScratchFolder folder;
  write_json_file(folder / "tokenizer.json", tiny_tokenizer_file());
  model.id = "org/m";
  model.tokenizer = std::make_shared<Tokenizer>(Tokenizer::load(folder.path()));
  model.stop_ids = {kEndOfTurn};
  model.vocab_size = kEndOfTurn + 1;
  model.context = kContext;
  use_call_format(CallFormat::Qwen3);
}

// A template names its format by the markers that it mentions.
void ScriptedPool::use_call_format(CallFormat format) {
  set_template(format_text("{{# {} #}}{}", text::markup_of(format).signature, kTemplate));
}

void ScriptedPool::set_template(const std::string& source) {
  const ScratchFolder folder;
  write_file(folder / "chat_template.jinja", source);
  model.chat =
      std::make_shared<ChatEncoder>(model.tokenizer, *ChatTemplate::load(folder.path()), model.stop_ids, false);
}

void ScriptedPool::change(const std::function<void(Script&)>& edit) {
  const std::lock_guard lock(mutex_);
  edit(script_);
  changed_.notify_all();
}

void ScriptedPool::say(const std::string& answer) {
  change([&](Script& script) { script.answer = answer; });
}

void ScriptedPool::await_tickets(size_t count) {
  std::unique_lock lock(mutex_);
  if (changed_.wait_for(lock, std::chrono::minutes(1), [&] { return tickets_ == count; })) return;
  throw Error("there are {} tickets, not {}", tickets_, count);
}

Order ScriptedPool::last_order() const {
  const std::lock_guard lock(mutex_);
  return last_order_;
}

std::string ScriptedPool::last_prompt() const { return model.tokenizer->decode(last_order().request.prompt); }

std::shared_ptr<const ServedModel> ScriptedPool::find(const std::string& name) {
  if (!name.empty() && name != model.id) throw ServeError(ServeError::Kind::UnknownModel, "no such model");
  return std::make_shared<ServedModel>(model);
}

std::unique_ptr<Ticket> ScriptedPool::submit(const ServedModel& /*served*/, std::vector<Order> orders) {
  const std::lock_guard lock(mutex_);
  if (tickets_ >= script_.max_tickets) throw ServeError(ServeError::Kind::Overloaded, "the queue is full");
  if (!orders.empty()) last_order_ = orders.back();
  ++tickets_;
  changed_.notify_all();
  return std::make_unique<ScriptedTicket>(*this, std::move(orders));
}

std::unique_ptr<Ticket> ScriptedPool::load(const std::string& name) { return submit(*find(name), {}); }

Json ScriptedPool::change_settings(const std::string& name, const Json& changes) {
  find(name);
  return changes;
}

Json ScriptedPool::status() const {
  return parse_json(R"({"models": [{"id": "org/m", "aliases": ["short"], "profiles": ["fast"], "base": null,
                                    "created": 86400, "context": 4096}]})",
                    "the status");
}

}  // namespace ferrule::testing
