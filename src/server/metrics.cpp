#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <nlohmann/json.hpp>

#include "text/unicode.h"

namespace ferrule::server {
namespace {

using prometheus::Labels;
using prometheus::Registry;

prometheus::Family<prometheus::Counter>& counters(Registry& registry, const std::string& name, const char* help) {
  return prometheus::BuildCounter().Name("ferrule_" + name + "_total").Help(help).Register(registry);
}

void set_gauge(Registry& registry, const std::string& name, const char* help, const Labels& labels, const Json& value) {
  prometheus::BuildGauge().Name("ferrule_" + name).Help(help).Register(registry).Add(labels).Set(value.get<double>());
}

void add_totals(Registry& registry, const Json& totals) {
  const auto add = [&](const char* name, const char* help, const char* key, const Labels& labels = {}) {
    counters(registry, name, help).Add(labels).Increment(totals.at(key).get<double>());
  };
  add("prefilled_tokens", "Prompt tokens that were computed", "prefilled_tokens");
  add("preemptions", "Answers that gave up their KV blocks for a while", "preemptions");
  add("worker_restarts", "Workers started again after a death or a hang", "worker_restarts");
  add("evictions", "Models unloaded to make room", "evictions");
  for (const std::string tier : {"device", "memory", "disk"}) {
    add("cache_hit_tokens", "Tokens found in the prefix cache", (tier + "_hits").c_str(), {{"tier", tier}});
  }
}

void add_gauges(Registry& registry, const Json& status) {
  const Json& queue = status.at("queue");
  set_gauge(registry, "running_sequences", "Answers being computed", {}, queue.at("running"));
  set_gauge(registry, "waiting_sequences", "Answers waiting for their turn", {}, queue.at("waiting"));
  set_gauge(registry, "held_requests", "Requests running or waiting", {}, queue.at("held"));
  set_gauge(registry, "held_requests_limit", "Requests that may be held", {}, queue.at("limit"));
  for (const auto& [device, memory] : status.at("memory").items()) {
    const Labels labels = {{"device", device}};
    set_gauge(registry, "memory_used_bytes", "Memory reserved for models", labels, memory.at("used_bytes"));
    set_gauge(registry, "memory_budget_bytes", "Memory that models may take", labels, memory.at("budget_bytes"));
  }
  for (const Json& model : status.at("models")) {
    set_gauge(registry, "model_loaded", "1 if the model is loaded", {{"model", model.at("id").get<std::string>()}},
              model.at("state") == "loaded" ? 1 : 0);
  }
  for (const Json& worker : status.at("workers")) {
    const Labels labels = {{"model", worker.at("model").get<std::string>()}};
    set_gauge(registry, "kv_blocks", "Blocks of the KV cache", labels, worker.at("blocks"));
    set_gauge(registry, "kv_blocks_used", "Blocks of the KV cache in use", labels, worker.at("used_blocks"));
  }
}

}  // namespace

struct Metrics::Parts {
  using Counters = prometheus::Family<prometheus::Counter>;

  Registry registry;
  Counters& requests = counters(registry, "requests", "HTTP requests");
  Counters& stream_errors = counters(registry, "stream_errors", "Streams that ended early");
  Counters& prompt_tokens = counters(registry, "prompt_tokens", "Tokens of prompts");
  Counters& cached_tokens = counters(registry, "cached_tokens", "Tokens of prompts that were cached");
  Counters& generated_tokens = counters(registry, "generated_tokens", "Tokens of answers");
  prometheus::Histogram& first_token =
      prometheus::BuildHistogram()
          .Name("ferrule_time_to_first_token_seconds")
          .Help("From a request's submission to its first token")
          .Register(registry)
          .Add({}, std::vector{0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0, 600.0});
};

Metrics::Metrics() : parts_(std::make_unique<Parts>()) {}
Metrics::~Metrics() = default;

void Metrics::count_request(const std::string& route, int status) {
  parts_->requests.Add({{"route", route}, {"status", std::to_string(status)}}).Increment();
}

void Metrics::count_stream_error(const std::string& code) { parts_->stream_errors.Add({{"code", code}}).Increment(); }

void Metrics::observe_first_token(double seconds) { parts_->first_token.Observe(seconds); }

void Metrics::count_tokens(const std::string& model, int64_t prompt, int64_t cached, int64_t generated) {
  const Labels labels = {{"model", model}};
  parts_->prompt_tokens.Add(labels).Increment(static_cast<double>(prompt));
  parts_->cached_tokens.Add(labels).Increment(static_cast<double>(cached));
  parts_->generated_tokens.Add(labels).Increment(static_cast<double>(generated));
}

std::string Metrics::text(const Json& status) const {
  Registry present;
  add_totals(present, status.at("totals"));
  add_gauges(present, status);
  const prometheus::TextSerializer serializer;
  // A model is named for its folder, whose name may be any bytes. Prometheus rejects a page that is not UTF-8.
  std::string page;
  text::append_repaired(page,
                        serializer.Serialize(parts_->registry.Collect()) + serializer.Serialize(present.Collect()));
  return page;
}

}  // namespace ferrule::server
