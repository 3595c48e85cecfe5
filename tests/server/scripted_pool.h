#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "workers/model_pool.h"

namespace ferrule::testing {

// What the model does. Its tokens are bytes.
struct Script {
  std::string answer = "Hello.";
  std::string sequel;  // of an order that already has tokens
  bool accepts = true;
  size_t pause_after = SIZE_MAX;      // tokens
  std::optional<ServeError> failure;  // in place of the pause
  size_t max_tickets = SIZE_MAX;
};

// A pool of one model, "org/m", whose template shows all that it is given.
class ScriptedPool final : public ModelPool {
 public:
  static constexpr int64_t kContext = 4096;
  static constexpr int64_t kCachedTokens = 3;

  ScriptedPool();

  void use_call_format(CallFormat format);
  void set_template(const std::string& source);
  void change(const std::function<void(Script&)>& edit);
  void say(const std::string& answer);
  // Throws after a long wait.
  void await_tickets(size_t count);
  Order last_order() const;
  std::string last_prompt() const;

  std::shared_ptr<const ServedModel> find(const std::string& name) override;
  std::unique_ptr<Ticket> submit(const ServedModel& served, std::vector<Order> orders) override;
  std::unique_ptr<Ticket> load(const std::string& name) override;
  std::unique_ptr<Ticket> plan(const std::string& name) override { return load(name); }
  bool unload(const std::string& name) override { return find(name) != nullptr; }
  Json change_settings(const std::string& name, const Json& changes) override;
  void add_adapter(const std::string&, const std::string&, const std::string& base) override { find(base); }
  void download(const std::string&) override {}
  Json status() const override;
  bool ready() const override { return true; }

  ServedModel model;  // to change between requests

 private:
  class ScriptedTicket;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Script script_;
  size_t tickets_ = 0;
  Order last_order_;
};

}  // namespace ferrule::testing
