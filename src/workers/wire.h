#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "workers/messages.h"

namespace ferrule {
struct ServeOptions;
}

// The messages between a server and a worker, as frames on their socket.
namespace ferrule::workers {

// A frame: the length, then the message. For Command, Report and ServeOptions, which opens the conversation.
template <class Message>
std::string encode(const Message& message);
// Takes what FrameReader gives. Throws Error unless it is exactly one message.
template <class Message>
Message decode(std::string_view bytes);

class FrameReader {
 public:
  static constexpr size_t kMaxFrameBytes = size_t{1} << 30;
  // Fills some of the target, or returns 0 at the end.
  using Source = std::function<size_t(std::span<char> target)>;

  explicit FrameReader(Source source) : source_(std::move(source)) {}

  // Valid until the next call. Empty at the end, also in the middle of a frame.
  std::optional<std::string_view> next();

 private:
  bool fill(size_t bytes);

  Source source_;
  std::string buffer_;
  size_t start_ = 0;
  size_t end_ = 0;
};

}  // namespace ferrule::workers
