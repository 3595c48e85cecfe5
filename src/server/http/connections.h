#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace ferrule::server {

// A thread for each connection. Only some may be at work on a request; the others are idle, still sending, or asking
// for something quick. When all places are taken, the one of those that has waited longest gives way to a newcomer, so
// neither slow clients nor a full queue can keep anyone from being answered.
class Connections {
 public:
  class Place {
    friend Connections;

    std::function<void()> interrupt_;
    std::thread thread_;
    std::chrono::steady_clock::time_point waiting_since_;
    bool working_ = false;
    bool evicted_ = false;
  };

  struct Client {
    std::function<void(Place&)> serve;
    std::function<void()> interrupt;  // makes its reads and writes fail, from another thread
    std::function<void()> close;      // called once, after any interrupt
  };

  // There are fewer places if the limits of the process do not allow these, which is logged.
  Connections(size_t max_working, size_t max_waiting);
  ~Connections();

  void add(const Client& client);
  // False if too many are at work.
  bool start_work(Place& place);
  // The request is over, whether it was at work or not.
  void wait_again(Place& place);

  // Gives those at work a moment to see stopping() and say so to their clients, then waits for all threads.
  void stop();
  bool stopping() const { return stopping_; }

 private:
  // Waits until fewer than that many are open, and has closed as many as that takes.
  void make_room(size_t places);
  void start(const Client& client);
  void run(std::list<Place>::iterator place, const Client& client);
  void join_finished();

  const size_t max_open_;
  const size_t max_working_;
  std::mutex mutex_;
  std::condition_variable closed_;
  std::list<Place> open_;
  std::list<Place> finished_;
  size_t working_ = 0;
  std::atomic<bool> stopping_ = false;
};

}  // namespace ferrule::server
