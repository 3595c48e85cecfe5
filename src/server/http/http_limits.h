#pragma once

#include <cstddef>
#include <cstdint>

// docs/api.md states all of these.
namespace ferrule::server {

struct HttpLimits {
  size_t head_bytes = size_t{64} << 10;
  size_t body_bytes = size_t{16} << 20;
  size_t small_body_bytes = size_t{64} << 10;   // these never wait for larger ones, or count against them
  size_t all_bodies_bytes = size_t{128} << 20;  // being read or parsed at once
  size_t spare_requests = 64;                   // served at once beyond those that the pool may hold
  size_t spare_connections = 256;               // beyond those requests; the one that has waited longest gives way
  double idle_seconds = 60;                     // between a connection's requests
  double read_seconds = 30;                     // for a whole head and body
  double write_seconds = 30;                    // for each MiB
  double acceptance_seconds = 5;                // that a stream waits for a refusal before it starts
};

constexpr size_t kMaxJsonValues = 1'000'000;
constexpr size_t kMaxChoices = 128;
constexpr size_t kMaxEmbeddingInputs = 2048;
constexpr size_t kMaxOrderBytes = size_t{64} << 20;  // of all choices' prompts and grammars
constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopBytes = 256;
constexpr size_t kMaxTools = 1024;
constexpr size_t kMaxTemplateArguments = 64;
constexpr int64_t kMaxLogProbs = 1'000'000;

}  // namespace ferrule::server
