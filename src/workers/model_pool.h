#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/json.h"
#include "generate/request.h"
#include "text/grammar.h"
#include "text/model_text.h"
#include "text/reply_parser.h"
#include "workers/folder_version.h"

namespace ferrule {
namespace workers {
class Version;
}

// A failure that a client is told about. Each API has its own shape for it.
class ServeError : public Error {
 public:
  enum class Kind : uint8_t { BadRequest, UnknownModel, ContextOverflow, Overloaded, DoesNotFit, Failed };

  ServeError(Kind cause, const std::string& message) : Error("{}", message), kind(cause) {}

  Kind kind;
  int64_t prompt_tokens = 0;  // of an overflow, with the context that does fit
  int64_t context = 0;
  size_t needed_bytes = 0;  // of a model that does not fit
  size_t available_bytes = 0;
};

// What a request's `model` names: weights, perhaps an adapter, and their settings. It never changes.
struct ServedModel {
  std::string id;
  std::shared_ptr<const Tokenizer> tokenizer;
  std::shared_ptr<const ChatEncoder> chat;  // null if the model has no template
  std::vector<int32_t> stop_ids;
  int64_t vocab_size = 0;
  int64_t context = 0;  // the most that could ever fit

  // Defaults that a request may override.
  Sampling sampling;
  int64_t max_tokens = 32768;
  std::string template_arguments = "{}";  // a JSON object, with enable_thinking if that is set
  std::optional<int64_t> thinking_budget_tokens;
  std::optional<int64_t> max_tool_result_tokens;

  // The pool's own: the versions that all of the above is from, and that its requests must run on.
  std::shared_ptr<workers::Version> base;
  std::shared_ptr<workers::Version> adapter;
  bool can_be_reloaded = true;  // false once the folder is known to hold other weights
};

// One answer or embedding to make.
struct Order {
  GenerationRequest request;  // its adapter, grammar and group are the pool's to set
  GrammarSource grammar;
  // The pool sets these too. A grammar may need the base's files beside the adapter's tokenizer.
  workers::FolderVersion adapter;
  workers::FolderVersion base_text;
};

// The orders of one HTTP request, on their way through the pool. One thread uses it. Destroying it cancels them.
class Ticket {
 public:
  using Duration = std::chrono::milliseconds;

  virtual ~Ticket() = default;

  // True once the prompts are known to fit and the grammars to compile, as far as that is known before the weights
  // load. Throws ServeError if they are refused.
  virtual bool await_acceptance(Duration patience) = 0;
  // All that has happened since the last call, in order; nothing if nothing did within `patience`. An update's
  // `request` is its order's index. Throws ServeError in place of an ending of Refused or Failed, once all updates
  // before it have been taken.
  virtual std::vector<Update> next(Duration patience) = 0;
  // No further update names the order.
  virtual void cancel(size_t order) = 0;
};

// All models of a server, and the workers that run them. Several threads may use it at once. Its errors are
// ServeErrors.
class ModelPool {
 public:
  virtual ~ModelPool() = default;

  // By id or alias; an empty name is the default model. It starts no worker.
  virtual std::shared_ptr<const ServedModel> find(const std::string& name) = 0;
  // Returns at once, and loads the model if need be. Overloaded if the queue is full.
  virtual std::unique_ptr<Ticket> submit(const ServedModel& model, std::vector<Order> orders) = 0;

  // The model is loaded when the ticket is accepted.
  virtual std::unique_ptr<Ticket> load(const std::string& name) = 0;
  // Starts to load it too, but the ticket is accepted as soon as status() has the context that fits.
  virtual std::unique_ptr<Ticket> plan(const std::string& name) = 0;
  // Its requests are finished first, and it returns false if that takes long.
  virtual bool unload(const std::string& name) = 0;
  // Merges `changes` into the model's settings, where null removes one, stores them, and returns them all.
  virtual Json change_settings(const std::string& name, const Json& changes) = 0;
  // Serves the adapter in `folder` as `name`, on the model `base`, or else on the one that its config names.
  virtual void add_adapter(const std::string& name, const std::string& folder, const std::string& base) = 0;
  // Starts to fetch a hub model, which is served once it is whole. status() shows how far it is.
  virtual void download(const std::string& hub_id) = 0;

  // These two never wait for a worker or a disk. docs/serving.md has the fields of the status.
  virtual Json status() const = 0;
  // False while pinned models load.
  virtual bool ready() const = 0;
};

}  // namespace ferrule
