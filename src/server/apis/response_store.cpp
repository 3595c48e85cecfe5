#include "server/apis/response_store.h"

#include <ranges>
#include <utility>

namespace ferrule::server {
namespace {

size_t bytes_of(const StoredResponse& response) {
  constexpr size_t kBookkeepingBytes = 256;
  size_t bytes = kBookkeepingBytes;
  for (const auto& item : response.items) bytes += kBookkeepingBytes + item.json.capacity();
  return bytes;
}

}  // namespace

void ResponseStore::add(StoredResponse response) {
  const std::scoped_lock lock(mutex_);
  const auto place = responses_.insert(responses_.end(), std::move(response));
  bytes_ += bytes_of(*place);
  places_.emplace(place->id, place);
  for (const auto& item : place->items) {
    if (!item.id.empty()) places_.emplace(item.id, place);
  }
  for (; bytes_ > most_bytes_; responses_.pop_front()) {
    const StoredResponse& oldest = responses_.front();
    bytes_ -= bytes_of(oldest);
    places_.erase(oldest.id);
    for (const auto& item : oldest.items) places_.erase(item.id);
  }
}

const StoredResponse* ResponseStore::use(const std::string& id) {
  const auto found = places_.find(id);
  if (found == places_.end()) return nullptr;
  responses_.splice(responses_.end(), responses_, found->second);
  return &*found->second;
}

std::optional<std::vector<std::string>> ResponseStore::conversation(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  std::vector<const StoredResponse*> chain;
  for (const std::string* wanted = &id; !wanted->empty(); wanted = &chain.back()->previous_id) {
    const StoredResponse* response = use(*wanted);
    if (response == nullptr || response->id != *wanted) return std::nullopt;
    chain.push_back(response);
  }
  std::vector<std::string> items;
  for (const StoredResponse* response : std::views::reverse(chain)) {
    for (const auto& item : response->items) items.push_back(item.json);
  }
  return items;
}

std::optional<std::string> ResponseStore::item(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  if (const StoredResponse* response = use(id)) {
    for (const auto& item : response->items) {
      if (item.id == id) return item.json;
    }
  }
  return std::nullopt;
}

}  // namespace ferrule::server
