#include "workers/mailbox.h"

#include <utility>

namespace ferrule::workers {

void Mailbox::accept_one() {
  const std::scoped_lock lock(mutex_);
  if (!error_ && --awaited_ == 0) changed_.notify_all();
}

void Mailbox::post(Update update) {
  {
    const std::scoped_lock lock(mutex_);
    if (error_) return;
    updates_.push_back(std::move(update));
  }
  changed_.notify_all();
}

void Mailbox::fail(const ServeError& error) {
  const std::scoped_lock lock(mutex_);
  if (!error_) error_ = error;
  changed_.notify_all();
}

void Mailbox::discard(size_t order) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(updates_, [&](const Update& update) { return update.request == order; });
}

bool Mailbox::await_acceptance(Ticket::Duration patience) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, patience, [&] { return awaited_ == 0 || error_; });
  if (awaited_ > 0 && error_) throw ServeError(*error_);
  return awaited_ == 0;
}

std::vector<Update> Mailbox::next(Ticket::Duration patience) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, patience, [&] { return !updates_.empty() || error_; });
  if (updates_.empty() && error_) throw ServeError(*error_);
  return std::exchange(updates_, {});
}

}  // namespace ferrule::workers
