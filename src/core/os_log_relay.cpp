#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "core/log.h"
#include "core/log_relay.h"

namespace ferrule::os {
namespace {

constexpr size_t kMostKeptBytes = size_t{1} << 20;
constexpr std::chrono::milliseconds kLinePatience(100);
constexpr std::chrono::seconds kFlushPatience(1);

void write_errors(std::string_view text) {
  while (!text.empty()) {
    const ssize_t done = write(STDERR_FILENO, text.data(), text.size());
    if (done >= 0) {
      text.remove_prefix(static_cast<size_t>(done));
    } else if (pollfd errors{STDERR_FILENO, POLLOUT, 0}; errno == EAGAIN) {
      poll(&errors, 1, -1);
    } else if (errno != EINTR) {
      return;
    }
  }
}

class Relay {
 public:
  Relay() {
    if (pipe(pipe_.data()) != 0) throw Error("cannot open a pipe: {}", std::generic_category().message(errno));
    for (const int end : pipe_) fcntl(end, F_SETFD, FD_CLOEXEC);
    std::thread(&Relay::write_all, this).detach();
    std::thread(&Relay::read_all, this).detach();
  }

  int descriptor() const { return pipe_[1]; }

  // While the reader keeps up, the text is written when this returns, so the log stays in step with what it tells of.
  void add(std::string_view text) {
    std::unique_lock lock(mutex_);
    const bool keeps_up = idle();
    if (dropped_lines_ > 0 || (!kept_.empty() && kept_.size() + text.size() > kMostKeptBytes)) {
      dropped_lines_ += std::ranges::count(text, '\n');
      return;
    }
    kept_ += text;
    changed_.notify_all();
    if (keeps_up) changed_.wait_for(lock, kLinePatience, [&] { return idle(); });
  }

  void flush() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kFlushPatience, [&] { return idle(); });
  }

 private:
  bool idle() const { return kept_.empty() && !writing_; }

  void write_all() {
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return !kept_.empty(); });
      std::string text = std::exchange(kept_, {});
      if (const size_t lines = std::exchange(dropped_lines_, 0); lines > 0)
        text += format_text("{} lines of this log were dropped, since it was not being read\n", lines);
      writing_ = true;
      lock.unlock();
      write_errors(text);
      lock.lock();
      writing_ = false;
      changed_.notify_all();
    }
  }

  void read_all() {
    for (std::array<char, 1 << 16> piece{};;) {
      const ssize_t got = read(pipe_[0], piece.data(), piece.size());
      if (got > 0) {
        add({piece.data(), static_cast<size_t>(got)});
      } else if (got == 0 || errno != EINTR) {
        return;
      }
    }
  }

  std::array<int, 2> pipe_{};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string kept_;
  size_t dropped_lines_ = 0;
  bool writing_ = false;
};

// Never destroyed, since its thread may be inside a write that never returns.
Relay* relay = nullptr;

}  // namespace

void start_log_relay() {
  relay = new Relay;
  set_log_sink([](const std::string& line) { relay->add(line + '\n'); });
}

int log_descriptor() { return relay != nullptr ? relay->descriptor() : STDERR_FILENO; }

void flush_log_relay() {
  if (relay != nullptr) relay->flush();
}

}  // namespace ferrule::os
