#include <ferrule/model.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "api/call.h"
#include "convert/text_files.h"
#include "generate/generation.h"
#include "jobs/model_defaults.h"
#include "jobs/tables/common.h"
#include "plan/generation_planner.h"
#include "settings/sampling.h"
#include "text/chat/encoder.h"
#include "text/chat/messages.h"
#include "text/chat/tool_list.h"

namespace ferrule::api {
namespace {

void check_range(const char* name, double value, settings::Range range) {
  try {
    range.check(value);
  } catch (const InputError& error) {
    throw InputError("{} is {}, but {}", name, value, error.what());
  }
}

ModelOptions engine_options(const std::string& model, const v1::LoadOptions& given) {
  check_range("threads", given.threads, kThreadsRange);
  if (given.max_context != 0) check_range("max_context", static_cast<double>(given.max_context), kContextRange);
  ModelOptions options{.model = model,
                       .lora = given.lora,
                       .device = given.device,
                       .all_gpus = given.all_gpus,
                       .offload = given.offload,
                       .precision = {.quantize = given.quantize},
                       .max_memory = given.max_memory.empty() ? MemoryLimits() : MemoryLimits(given.max_memory),
                       .max_context = given.max_context,
                       .threads = given.threads};
  if (given.dtype != "auto") options.precision.dtype = parse_float_dtype(given.dtype);
  return options;
}

struct Loaded {
  explicit Loaded(const ModelOptions& options)
      : runtime(options),
        text(ModelText::load(runtime.text_options())),
        generation_config(read_generation_config(runtime.text_options())) {
    runtime.open_adapter();
    scheduler = start_scheduler(runtime, plan_conversation(runtime, false));
  }

  // The variables may hold `tools`, and `messages` with more than a Message can.
  std::vector<int32_t> chat_prompt(const std::vector<v1::Message>& messages, const std::string& variables) const {
    if (!text.has_template())
      throw InputError("{} has no chat template; give it a plain prompt", runtime.options().model);
    Json request = {{"messages", Json::array()}, {"add_generation_prompt", true}, {"tools", nullptr}};
    for (const auto& [role, content] : messages) request["messages"].push_back({{"role", role}, {"content", content}});
    const Json more = variables.empty() ? Json::object() : parse_json(variables, "template_variables");
    if (!more.is_object()) throw InputError("template_variables must be a JSON object");
    request.update(more);
    Conversation conversation{.tools = std::make_shared<const Json>(text::standard_tools(request["tools"]))};
    text::read_messages(request["messages"], "messages", *conversation.tools, text::NumberSpellings(variables),
                        conversation.messages);
    for (ChatMessage& message : conversation.messages) message.trained = false;
    const bool add_generation_prompt = request["add_generation_prompt"] != false;
    request.erase("messages");
    conversation.variables = std::make_shared<const Json>(std::move(request));
    const ChatEncoder& chat = text.require_chat();
    return chat.encode(chat.prompt(std::move(conversation), add_generation_prompt).text);
  }

  GenerationRequest request(std::vector<int32_t> prompt, const v1::GenerateOptions& options) const {
    const int64_t max_tokens = std::min(options.max_tokens, settings::kMaxCount);
    check_range("max_tokens", static_cast<double>(max_tokens), kAnswerTokensRange);
    const SamplingOptions sampling{.temperature = options.temperature,
                                   .top_p = options.top_p,
                                   .min_p = options.min_p,
                                   .repetition_penalty = options.repetition_penalty,
                                   .top_k = options.top_k};
    // Any top_k will do: one outside the vocabulary keeps all tokens.
    settings::for_each_sampling_setting(sampling, [](const auto& setting, const auto& field) {
      if (field && &setting != &settings::kTopK) check_range(setting.key, static_cast<double>(*field), setting.range);
    });
    return {.prompt = std::move(prompt),
            .sampling = resolve_sampling(sampling, generation_config, options.seed.value_or(std::random_device()())),
            .max_tokens = max_tokens,
            .stop_ids = text.stop_ids};
  }

  Runtime runtime;
  ModelText text;
  Config generation_config;
  std::unique_ptr<Scheduler> scheduler;
};

// Lets one call at a time use a model. A wait can be cancelled, and a callback cannot wait for its own call.
class Turns {
 public:
  void lock() {
    if (holder_ == std::this_thread::get_id()) throw InputError("a callback cannot use the model that called it");
    while (!mutex_.try_lock_for(std::chrono::milliseconds(20))) {
      if (os::stop_requested()) throw Interrupted("stopped while another call had the model");
    }
    holder_ = std::this_thread::get_id();
  }
  void unlock() {
    holder_ = std::thread::id();
    mutex_.unlock();
  }

 private:
  std::timed_mutex mutex_;
  std::atomic<std::thread::id> holder_;
};

}  // namespace
}  // namespace ferrule::api

namespace ferrule::v1 {

std::string version() { return FERRULE_VERSION; }

struct Model::State {
  explicit State(ModelOptions given) : options(std::move(given)), loaded(std::in_place, options) {}

  // One of `text` and `messages` is set.
  static Reply answer(State* state, const std::string* text, const std::vector<Message>* messages,
                      const GenerateOptions& given) {
    api::Call call(given.cancelled);
    return call.run([&] {
      if (state == nullptr) throw ferrule::InputError("this Model was moved from");
      if (text != nullptr && !given.template_variables.empty())
        throw ferrule::InputError("template_variables are for a chat");
      const std::scoped_lock turn(state->turns);
      api::Loaded& model = state->loaded ? *state->loaded : state->loaded.emplace(state->options);
      std::vector<int32_t> prompt = text != nullptr ? model.text.tokenizer->encode(*text, true)
                                                    : model.chat_prompt(*messages, given.template_variables);
      return state->run(model.request(std::move(prompt), given), text != nullptr, [&](const std::string& piece) {
        if (given.on_text && !piece.empty()) call.shield([&] { given.on_text(piece); });
      });
    });
  }

  Reply run(const GenerationRequest& request, bool continued, const std::function<void(const std::string&)>& on_piece) {
    Reply reply{.prompt_ids = request.prompt};
    Generation generation;
    try {
      generation =
          generate_text(*loaded->scheduler, *loaded->text.tokenizer, request, continued, [&](const std::string& piece) {
            reply.text += piece;
            on_piece(piece);
          });
    } catch (const ferrule::InputError&) {
      throw;
    } catch (...) {
      loaded.reset();  // a scheduler does not outlive a failure of its device, so the next call loads anew
      throw;
    }
    reply.finish_reason = !generation.ending ? "cancelled" : generation.ending == Ending::StopToken ? "stop" : "length";
    reply.token_ids = std::move(generation.tokens);
    reply.log_probs = std::move(generation.log_probs);
    return reply;
  }

  ModelOptions options;
  std::optional<api::Loaded> loaded;
  api::Turns turns;
};

Model::Model(const std::string& model, const LoadOptions& options)
    : state_(api::Call(options.cancelled).run([&] {
        return std::make_unique<State>(api::engine_options(model, options));
      })) {}

Model::Model(Model&& other) noexcept = default;
Model& Model::operator=(Model&& other) noexcept = default;
Model::~Model() = default;

Reply Model::generate(const std::string& prompt, const GenerateOptions& options) {
  return State::answer(state_.get(), &prompt, nullptr, options);
}

Reply Model::chat(const std::vector<Message>& messages, const GenerateOptions& options) {
  return State::answer(state_.get(), nullptr, &messages, options);
}

}  // namespace ferrule::v1
