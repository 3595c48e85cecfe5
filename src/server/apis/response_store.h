#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace ferrule::server {

// What one response added to its conversation.
struct StoredResponse {
  struct Item {
    std::string id;  // only one of its output has any
    std::string json;
  };

  std::string id;
  std::string previous_id;
  std::vector<Item> items;  // its input, then its output
};

// Recent responses, in RAM alone, for requests that name them instead of sending them again. For any thread.
class ResponseStore {
 public:
  explicit ResponseStore(size_t most_bytes = size_t{64} << 20) : most_bytes_(most_bytes) {}

  // Those that were unused for longest make way.
  void add(StoredResponse response);
  // The JSON of all items up to that response's last. Nothing if any part of them is gone.
  std::optional<std::vector<std::string>> conversation(const std::string& id);
  std::optional<std::string> item(const std::string& id);

 private:
  using Place = std::list<StoredResponse>::iterator;

  const StoredResponse* use(const std::string& id);

  size_t most_bytes_;
  std::mutex mutex_;
  std::list<StoredResponse> responses_;  // the last used comes last
  std::map<std::string, Place> places_;  // by the ids of responses, and of their items
  size_t bytes_ = 0;
};

}  // namespace ferrule::server
