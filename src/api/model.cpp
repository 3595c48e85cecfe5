#include <ferrule/model.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "api/call.h"
#include "engine/generation_planner.h"
#include "engine/model_defaults.h"
#include "engine/tables/common.h"
#include "generate/generation.h"
#include "settings/sampling.h"
#include "text/chat_template.h"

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
        tokenizer(Tokenizer::load(runtime.folder())),
        generation_config(read_generation_config(runtime.folder())),
        stop_ids(read_stop_ids(runtime.folder(), tokenizer)) {
    runtime.open_adapter();
    scheduler = start_scheduler(runtime, plan_conversation(runtime, false));
  }

  // The template is read only now, so that one which we cannot run does not keep a model from continuing texts.
  std::string render(const std::vector<v1::Message>& messages, const std::string& variables) {
    if (!chat_template) chat_template = ChatTemplate::load(runtime.folder());
    if (!chat_template) throw InputError("{} has no chat template; give it a plain prompt", runtime.options().model);
    Json request = {{"messages", Json::array()}, {"add_generation_prompt", true}};
    for (const auto& [role, content] : messages) request["messages"].push_back({{"role", role}, {"content", content}});
    const Json more = variables.empty() ? Json::object() : parse_json(variables, "template_variables");
    if (!more.is_object()) throw InputError("template_variables must be a JSON object");
    request.update(more);
    return chat_template->render(request);
  }

  GenerationRequest request(const std::string& prompt, bool is_chat, const v1::GenerateOptions& options) const {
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
    return {.prompt = tokenizer.encode(prompt, !is_chat),
            .sampling = resolve_sampling(sampling, generation_config, options.seed.value_or(std::random_device()())),
            .max_tokens = max_tokens,
            .stop_ids = stop_ids};
  }

  Runtime runtime;
  Tokenizer tokenizer;
  Config generation_config;
  std::vector<int32_t> stop_ids;
  std::optional<ChatTemplate> chat_template;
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
      const std::string prompt = text != nullptr ? *text : model.render(*messages, given.template_variables);
      return state->run(model.request(prompt, text == nullptr, given), text != nullptr, [&](const std::string& piece) {
        if (given.on_text && !piece.empty()) call.shield([&] { given.on_text(piece); });
      });
    });
  }

  Reply run(const GenerationRequest& request, bool continued, const std::function<void(const std::string&)>& on_piece) {
    Reply reply{.prompt_ids = request.prompt};
    Generation generation;
    try {
      generation =
          generate_text(*loaded->scheduler, loaded->tokenizer, request, continued, [&](const std::string& piece) {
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
