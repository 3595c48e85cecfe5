#include "server/http/connections.h"

#include <algorithm>
#include <system_error>

#include "core/log.h"
#include "core/process_limits.h"

namespace ferrule::server {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kFarewell{2};
// In a burst, a connection has this long to show its request before it gives way to the next.
constexpr std::chrono::milliseconds kGrace{50};
constexpr std::chrono::seconds kRoomPatience{1};

// Each takes a descriptor and a thread. The rest is for workers, for files, and for the memory of requests.
size_t fitting_connections(size_t wanted) {
  constexpr size_t kFewest = 4;
  constexpr size_t kKeptDescriptors = 24;
  const size_t descriptors = os::spare_descriptors();
  const size_t by_files = descriptors - std::min(descriptors, std::max(kKeptDescriptors, descriptors / 8));
  const size_t by_threads = os::spare_threads() / 2;
  const size_t fitting = std::max(kFewest, std::min(by_files, by_threads));
  if (fitting >= wanted) return wanted;
  notice("The limits of this process leave room for {} connections, not {}; for more, raise ulimit {}", fitting, wanted,
         by_files < by_threads ? "-n" : "-v, -d or -u");
  return fitting;
}

}  // namespace

Connections::Connections(size_t max_working, size_t max_waiting)
    : max_open_(fitting_connections(max_working + max_waiting)),
      max_working_(std::min(max_working, max_open_ - std::min(max_waiting, max_open_ / 4))) {}

Connections::~Connections() { stop(); }

void Connections::add(const Client& client) {
  make_room(max_open_);
  try {
    try {
      start(client);
    } catch (const std::system_error&) {
      // A limit that is not known here has been reached, such as a cgroup's.
      std::unique_lock lock(mutex_);
      const size_t open = open_.size();
      lock.unlock();
      make_room(open - open / 8);
      start(client);
    }
  } catch (const std::system_error& error) {
    client.close();
    notice("dropped a connection, since no thread could start: {}", error.what());
  }
}

void Connections::start(const Client& client) {
  join_finished();
  const std::lock_guard lock(mutex_);
  if (stopping_) return client.close();
  // It joins the open ones only once its thread has started.
  std::list<Place> added(1);
  const auto place = added.begin();
  place->interrupt_ = client.interrupt;
  place->waiting_since_ = Clock::now();
  place->thread_ = std::thread([this, place, client] { run(place, client); });
  open_.splice(open_.end(), added);
}

void Connections::make_room(size_t places) {
  std::unique_lock lock(mutex_);
  const auto deadline = Clock::now() + kRoomPatience;
  while (open_.size() >= places && !stopping_ && Clock::now() < deadline) {
    Place* oldest = nullptr;
    for (Place& place : open_) {
      if (place.evicted_ || place.working_) continue;
      if (oldest == nullptr || place.waiting_since_ < oldest->waiting_since_) oldest = &place;
    }
    if (oldest != nullptr && Clock::now() >= oldest->waiting_since_ + kGrace) {
      oldest->evicted_ = true;
      oldest->interrupt_();
    }
    closed_.wait_for(lock, kGrace);
  }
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
  place.waiting_since_ = Clock::now();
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
