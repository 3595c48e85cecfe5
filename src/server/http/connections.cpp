#include "server/http/connections.h"

#include <chrono>
#include <system_error>

#include "core/log.h"

namespace ferrule::server {
namespace {

constexpr std::chrono::seconds kFarewell{2};

}  // namespace

Connections::Connections(size_t max_working, size_t max_waiting)
    : max_working_(max_working), max_open_(max_working + max_waiting) {}

Connections::~Connections() { stop(); }

void Connections::add(const Client& client) {
  join_finished();
  const std::lock_guard lock(mutex_);
  if (stopping_) return client.close();
  make_room();
  const auto place = open_.emplace(open_.end());
  place->interrupt_ = client.interrupt;
  place->waiting_since_ = ++clock_;
  try {
    place->thread_ = std::thread([this, place, client] { run(place, client); });
  } catch (const std::system_error& error) {
    open_.erase(place);
    client.close();
    notice("dropped a connection, since no thread could start: {}", error.what());
  }
}

void Connections::make_room() {
  if (open_.size() < max_open_) return;
  size_t staying = 0;
  Place* oldest = nullptr;
  for (Place& place : open_) {
    if (place.evicted_) continue;
    ++staying;
    if (!place.working_ && (oldest == nullptr || place.waiting_since_ < oldest->waiting_since_)) oldest = &place;
  }
  if (staying < max_open_ || oldest == nullptr) return;
  oldest->evicted_ = true;
  oldest->interrupt_();
}

void Connections::run(std::list<Place>::iterator place, const Client& client) {
  try {
    client.serve(*place);
  } catch (const std::exception& error) {
    notice("dropped a connection: {}", error.what());
  }
  wait_again(*place);
  // Under the lock, so that no interrupt reaches a descriptor that has been reused.
  const std::lock_guard lock(mutex_);
  client.close();
  finished_.splice(finished_.end(), open_, place);
  closed_.notify_all();
}

bool Connections::start_work(Place& place) {
  const std::lock_guard lock(mutex_);
  if (place.evicted_ || working_ == max_working_) return false;
  place.working_ = true;
  ++working_;
  return true;
}

void Connections::wait_again(Place& place) {
  const std::lock_guard lock(mutex_);
  if (place.working_) --working_;
  place.working_ = false;
  place.waiting_since_ = ++clock_;
}

void Connections::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  const auto all_closed = [&] { return open_.empty(); };
  for (const Place& place : open_) {
    if (!place.working_) place.interrupt_();
  }
  closed_.wait_for(lock, kFarewell, all_closed);
  for (const Place& place : open_) place.interrupt_();
  closed_.wait(lock, all_closed);
  lock.unlock();
  join_finished();
}

void Connections::join_finished() {
  std::list<Place> finished;
  {
    const std::lock_guard lock(mutex_);
    finished.swap(finished_);
  }
  for (Place& place : finished) place.thread_.join();
}

}  // namespace ferrule::server
