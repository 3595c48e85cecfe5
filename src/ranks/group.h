#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/wire.h"
#include "ranks/post.h"
#include "ranks/watch.h"

namespace ferrule {

class LinkedGpus;

// Another rank is lost or stuck, so no message can be exchanged any more. This rank's own state is whole.
class RankLost : public Error {
 public:
  using Error::Error;
};

// Rank 0 has finished, and so have the others then.
class GroupEnded : public Error {
 public:
  using Error::Error;
};

// One rank's side of a group. Rank 0 leads, and the others do what it says. One thread uses it; two of its own keep
// messages moving and watch the other ranks. Every wait may throw RankLost, or GroupEnded.
class Group {
 public:
  // What MPI and the messages of small steps come to hold in host memory.
  static constexpr size_t kHostBytes = size_t{24} << 20;

  enum class Wait : uint8_t {
    Due,        // for what must come: the group fails if no rank makes progress meanwhile
    Stoppable,  // the same, but a stop signal throws Interrupted
    Idle,       // for the next command, as long as the others are alive
  };

  // `on_fault` is called once, from any thread, as soon as the group cannot go on.
  Group(std::unique_ptr<Comm> comm, std::function<void(const Fault&)> on_fault);
  ~Group();

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool leads() const { return rank_ == 0; }
  void set_hosts(std::vector<std::string> hosts);
  const std::vector<std::string>& hosts() const { return hosts_; }
  std::string name_of(int rank) const;

  // Neither waits.
  template <class Message>
  void send(int to, const Message& message) {
    send_bytes(to, wire::pack(message));
  }
  template <class Message>
  void send_to_all(const Message& message) {
    const std::string bytes = wire::pack(message);
    for (int to = 0; to < size_; ++to) {
      if (to != rank_) send_bytes(to, bytes);
    }
  }
  bool has_message(int from);
  template <class Message>
  Message receive(int from, Wait wait = Wait::Due) {
    return wire::unpack<Message>(receive_bytes(from, wait));
  }
  // Each rank's message, in their order.
  template <class Message>
  std::vector<Message> exchange(const Message& own, Wait wait = Wait::Due) {
    send_to_all(own);
    std::vector<Message> all;
    for (int from = 0; from < size_; ++from) all.push_back(from == rank_ ? own : receive<Message>(from, wait));
    return all;
  }
  void finish_sending();

  // All ranks start the same work in the same order. The values are in use until finish_work() or abandon().
  void start(Post::Work work, std::span<float> values);
  void finish_work();
  // Gives up such work. If there was some, nothing more can be exchanged.
  void abandon();

  // For what goes another way, such as through `gpus`.
  void wait_for(const std::function<bool()>& ready) { wait_until(ready, Wait::Due); }
  LinkedGpus* gpus = nullptr;

  void set_stall_seconds(double seconds);
  // Any thread may call these.
  void fail(const Fault& fault);
  bool waiting() const { return waiting_ != kNotWaiting; }
  // A rank that is suspended at the wrong moment keeps another inside MPI.
  bool inside_mpi() const { return inside_mpi_; }
  // Set while this rank has work that it would save after a fault.
  std::atomic<bool> has_unsaved_work = false;

  // Tells the others, and returns whether they all left too within that time. Only then is MPI closed.
  bool leave(double seconds);

 private:
  static constexpr int kNotWaiting = -1;

  void send_bytes(int to, std::string bytes);
  std::string receive_bytes(int from, Wait wait);
  void wait_until(const std::function<bool()>& ready, Wait wait);
  bool advance();
  void stop_threads();
  void keep_moving();
  void keep_watch();

  std::unique_ptr<Comm> comm_;
  const int rank_;
  const int size_;
  std::function<void(const Fault&)> on_fault_;
  std::vector<std::string> hosts_;

  // An MPI call may block, so the watch has a lock of its own, which is taken second.
  std::mutex post_mutex_;
  Post post_;
  std::vector<uint64_t> beats_sent_;
  uint64_t echoes_ = 0;  // of the process's progress: what waiting noted
  bool leaving_ = false;
  std::condition_variable post_changed_;

  mutable std::mutex watch_mutex_;
  Watch watch_;
  std::optional<Fault> fault_;
  std::condition_variable watch_ended_;

  std::atomic<int> waiting_ = kNotWaiting;
  std::atomic<uint64_t> beat_ = 1;
  std::atomic<bool> inside_mpi_ = false;
  std::atomic<bool> broken_ = false;
  std::atomic<bool> ending_ = false;
  std::thread mover_;
  std::thread watcher_;
};

}  // namespace ferrule
