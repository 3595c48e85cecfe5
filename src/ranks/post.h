#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "backend/comm.h"

namespace ferrule {

// Carries messages of any size, and work on buffers that all ranks share, a little at each call of advance().
// It never waits. Both go in small pieces, so that even a slow link shows signs of life all the time.
class Post {
 public:
  static constexpr size_t kPieceBytes = size_t{1} << 20;
  static constexpr size_t kOpenPieces = 8;  // of shared work, for each of which MPI takes a buffer

  enum class Work : uint8_t { Sum, CopyFromFirst };
  // Gets each heartbeat, and an empty one for anything else that arrives.
  using Listener = std::function<void(int from, std::string_view heartbeat)>;

  Post(Comm& comm, Listener listener) : comm_(comm), listener_(std::move(listener)), peers_(comm.size()) {}

  void send(int to, std::string message);
  void send_heartbeat(int to, std::string heartbeat);
  bool heartbeat_under_way(int to) const { return peers_[to].heartbeat.pending != nullptr; }
  bool has_message(int from) const { return !peers_[from].messages.empty(); }
  std::string take_message(int from);
  void start(Work work, std::span<float> values);
  bool working() const { return !waiting_.empty() || !open_.empty(); }
  bool sending() const { return !sent_.empty(); }
  // Whether anything but a heartbeat is on its way in or out.
  bool busy() const;

  // Returns whether anything but a heartbeat moved.
  bool advance();

 private:
  struct Piece {
    std::shared_ptr<std::string> bytes;
    std::unique_ptr<Comm::Pending> pending;
    int tag = 0;
  };
  struct Peer {
    Piece heartbeat;
    std::deque<Piece> arriving;
    std::string partial;
    std::deque<std::string> messages;
  };

  bool take_arrivals(int from);

  Comm& comm_;
  Listener listener_;
  std::vector<Peer> peers_;
  std::list<Piece> sent_;
  std::deque<std::pair<Work, std::span<float>>> waiting_;
  std::list<std::unique_ptr<Comm::Pending>> open_;
};

}  // namespace ferrule
