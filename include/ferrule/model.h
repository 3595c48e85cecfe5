#pragma once

#include <ferrule/errors.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace ferrule::v1 {

// Such as "0.1.0".
std::string version();

// Callbacks run on the thread that made the call. If one throws, the call ends as if cancelled, and throws that again.
// This one is asked between steps of work, until it first says true.
using CancelCheck = std::function<bool()>;

// Each means what the flag of that name does.
struct LoadOptions {
  std::string lora{};
  std::string device = "auto";
  bool all_gpus = false;  // --device-map auto
  std::string dtype = "auto";
  std::string quantize{};
  std::string max_memory{};  // such as "8GiB"; it covers the whole process
  bool offload = true;
  std::int64_t max_context = 0;  // 0 for as much as fits, up to 16,384 tokens
  int threads = 0;               // 0 for all cores
  CancelCheck cancelled{};
};

// What is not set comes from the model's generation_config.json.
struct GenerateOptions {
  std::int64_t max_tokens = 256;
  std::optional<double> temperature{};
  std::optional<std::int64_t> top_k{};
  std::optional<double> top_p{};
  std::optional<double> min_p{};
  std::optional<double> repetition_penalty{};
  std::optional<std::uint64_t> seed{};
  // For a chat: a JSON object, such as {"enable_thinking": false} or {"tools": [...]}. Its "messages" take the place of
  // the call's, for turns that have more than a role and a text.
  std::string template_variables{};
  std::function<void(const std::string& piece)> on_text{};  // gets whole UTF-8 characters, as they come
  CancelCheck cancelled{};
};

struct Message {
  std::string role;
  std::string content;
};

struct Reply {
  std::string text;
  std::string finish_reason;  // "stop", "length" or "cancelled"
  std::vector<std::int32_t> prompt_ids;
  std::vector<std::int32_t> token_ids;  // with the stop token, if one came
  std::vector<float> log_probs;         // the model's own, for each of those
};

// A loaded model, which holds its memory until it is destroyed. Calls from several threads take turns.
class Model {
 public:
  // A folder or a hub id. One that does not fit is refused before any weight is read.
  explicit Model(const std::string& model, const LoadOptions& options = {});
  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;
  ~Model();

  // Continues a text. If it is cancelled, it returns what it has.
  Reply generate(const std::string& prompt, const GenerateOptions& options = {});
  // The same for the next turn of a conversation. What earlier calls computed of it is reused.
  Reply chat(const std::vector<Message>& messages, const GenerateOptions& options = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ferrule::v1
