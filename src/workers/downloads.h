#pragma once

#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace ferrule::workers {

struct Download {
  std::string id;
  bool finished = false;
  uint64_t done_bytes = 0;
  uint64_t total_bytes = 0;  // of the files that it has come to
  std::optional<std::string> error;
};

// Fetches hub models on a thread, one after another.
class Downloads {
 public:
  static constexpr size_t kMaxListed = 32;
  // Called on that thread. What it throws is the download's error.
  using Arrival = std::function<void(const std::string& id, const std::filesystem::path& folder)>;

  explicit Downloads(Arrival on_arrival);
  // Breaks off the download, which a later one takes up.
  ~Downloads();

  // Throws ServeError for what is no hub id, or if too many are waiting.
  void start(const std::string& id);
  std::vector<Download> list() const;

 private:
  void work();
  void fetch(Download& download);

  Arrival on_arrival_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Download> downloads_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace ferrule::workers
