#include "workers/downloads.h"

#include <algorithm>
#include <utility>

#include "hub/hub.h"
#include "workers/model_pool.h"

namespace ferrule::workers {

Downloads::Downloads(Arrival on_arrival) : on_arrival_(std::move(on_arrival)), thread_([this] { work(); }) {}

Downloads::~Downloads() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Downloads::start(const std::string& id) {
  // A folder's path must not become a way to serve it.
  if (!is_hub_id(id)) {
    throw ServeError(ServeError::Kind::BadRequest,
                     format_text("'{}' is not a hub id such as Qwen/Qwen3-0.6B", id.substr(0, 200)));
  }
  const std::scoped_lock lock(mutex_);
  downloads_.remove_if([&](const Download& download) { return download.finished && download.id == id; });
  if (std::ranges::count(downloads_, id, &Download::id) > 0) return;
  if (downloads_.size() == kMaxListed) {
    if (!downloads_.front().finished) {
      throw ServeError(ServeError::Kind::Overloaded, format_text("{} downloads are waiting already", kMaxListed));
    }
    downloads_.pop_front();
  }
  downloads_.push_back({.id = id});
  changed_.notify_one();
}

std::vector<Download> Downloads::list() const {
  const std::scoped_lock lock(mutex_);
  return {downloads_.begin(), downloads_.end()};
}

void Downloads::work() {
  std::unique_lock lock(mutex_);
  while (!closing_) {
    const auto next = std::ranges::find(downloads_, false, &Download::finished);
    if (next == downloads_.end()) {
      changed_.wait(lock);
      continue;
    }
    lock.unlock();
    std::optional<std::string> failure;
    try {
      fetch(*next);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    lock.lock();
    next->error = std::move(failure);
    next->finished = true;
  }
}

void Downloads::fetch(Download& download) {
  uint64_t whole_files = 0;
  const auto progress = [&](std::string_view /*file*/, uint64_t done, uint64_t total) {
    const std::scoped_lock lock(mutex_);
    if (closing_) throw Interrupted("the server is shutting down");
    download.done_bytes = whole_files + done;
    download.total_bytes = whole_files + total;
    if (done == total) whole_files += total;
  };
  on_arrival_(download.id, resolve_model(download.id, ModelFiles::All, progress));
}

}  // namespace ferrule::workers
