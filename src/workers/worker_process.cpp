#include "workers/worker_process.h"

#include <future>
#include <utility>

#include "core/log.h"
#include "workers/wire.h"

namespace ferrule::workers {

WorkerProcess::WorkerProcess(const std::function<std::unique_ptr<WorkerChild>()>& start, std::string greeting,
                             Listener listener)
    : listener_(std::move(listener)) {
  outbox_.push_back(std::move(greeting));
  std::promise<void> started;
  std::future<void> outcome = started.get_future();
  // The child dies with the thread that starts it, so that must be one that outlives it.
  reader_ = std::thread([this, &start, started = std::move(started)]() mutable {
    try {
      child_ = start();
      writer_ = std::thread([this] { write_all(); });
    } catch (const std::exception&) {
      if (child_) child_->kill(), child_->wait([](const Report&) {});
      return started.set_exception(std::current_exception());
    }
    started.set_value();
    read_all();
  });
  try {
    outcome.get();
  } catch (const std::exception&) {
    reader_.join();
    throw;
  }
}

WorkerProcess::~WorkerProcess() {
  child_->kill();
  reader_.join();
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  writer_.join();
}

void WorkerProcess::send(const Command& command) {
  std::string frame = encode(command);
  {
    const std::scoped_lock lock(mutex_);
    outbox_.push_back(std::move(frame));
  }
  changed_.notify_one();
}

void WorkerProcess::write_all() noexcept {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closing_ || !outbox_.empty(); });
    if (closing_) return;
    const std::string frame = std::move(outbox_.front());
    outbox_.pop_front();
    lock.unlock();
    if (!child_->socket().write(frame)) return;
  }
}

void WorkerProcess::read_all() noexcept {
  try {
    std::optional<std::string> fault;
    try {
      FrameReader frames([this](std::span<char> target) { return child_->socket().read_some(target); });
      while (const auto frame = frames.next()) listener_.on_report(decode<Report>(*frame));
    } catch (const std::exception& error) {
      child_->kill();
      fault = format_text("was killed, since {}", error.what());
    }
    listener_.on_end(fault.value_or(child_->wait(listener_.on_report)));
  } catch (const std::exception& error) {
    notice("The end of worker {} could not be handled: {}", pid(), error.what());
  }
  done_ = true;
}

}  // namespace ferrule::workers
