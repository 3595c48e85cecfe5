// The only source that includes httplib, which is slow to compile. httplib accepts connections, and parses and frames
// messages. Threads and deadlines are ours: its pool makes newcomers queue behind slow clients, and its timeouts apply
// to each read, so a client that trickles would never meet them.
#include "server/http/listener.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 4096
#include <httplib.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <limits>
#include <system_error>
#include <thread>
#include <utility>

#include "core/log.h"
#include "core/os.h"
#include "core/stopwatch.h"
#include "server/api_error.h"
#include "server/http/connections.h"

namespace ferrule::server {
namespace {

namespace net = httplib::detail;

constexpr size_t kMebibyte = size_t{1} << 20;
constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

// A socket whose reads share one deadline and one allowance of bytes.
class TimedStream final : public httplib::Stream {
 public:
  TimedStream(socket_t socket, double write_seconds) : socket_(socket), write_seconds_(write_seconds) {
    net::set_nonblocking(socket, true);
  }

  void set_deadline(double seconds) {
    reading_.lap();
    read_seconds_ = seconds;
  }
  void allow(size_t bytes) { allowance_ = bytes; }
  bool timed_out() const { return reading_.seconds() >= read_seconds_; }
  bool exhausted() const { return allowance_ == 0; }

  // Closing with bytes unread resets the connection, and the client would then miss the response.
  void discard_input(double seconds) {
    constexpr double kSilence = 0.5;
    const Stopwatch watch;
    while (watch.seconds() < seconds) {
      set_deadline(kSilence);
      next_ = end_;
      if (!fill()) return;
    }
  }

  bool is_readable() const override { return next_ < end_; }
  bool wait_readable() const override {
    return is_readable() || wait(net::select_read, read_seconds_ - reading_.seconds());
  }
  bool wait_writable() const override { return true; }  // write() waits

  ssize_t read(char* target, size_t size) override {
    if (exhausted() || (!is_readable() && !fill())) return -1;
    const size_t count = std::min({size, end_ - next_, allowance_});
    std::copy_n(buffer_.data() + next_, count, target);
    next_ += count;
    allowance_ -= count;
    return static_cast<ssize_t>(count);
  }

  ssize_t write(const char* bytes, size_t size) override {
    const size_t count = std::min(size, kMebibyte);
    const Stopwatch writing;
    for (size_t done = 0; done < count;) {
      const ssize_t sent = net::send_socket(socket_, bytes + done, count - done, 0);
      if (sent > 0) {
        done += static_cast<size_t>(sent);
      } else if (errno != EAGAIN || !wait(net::select_write, write_seconds_ - writing.seconds())) {
        return -1;
      }
    }
    return static_cast<ssize_t>(count);
  }

  void get_remote_ip_and_port(std::string& ip, int& port) const override {
    net::get_remote_ip_and_port(socket_, ip, port);
  }
  void get_local_ip_and_port(std::string& ip, int& port) const override {
    net::get_local_ip_and_port(socket_, ip, port);
  }
  socket_t socket() const override { return socket_; }
  time_t duration() const override { return static_cast<time_t>(reading_.seconds() * 1e3); }

 private:
  bool wait(ssize_t (*select)(socket_t, time_t, time_t), double seconds) const {
    // It rounds down to milliseconds, and must not return before the deadline.
    return seconds > 0 && select(socket_, 0, static_cast<time_t>(seconds * 1e6) + 1000) > 0;
  }

  bool fill() {
    if (!wait_readable()) return false;
    const ssize_t count = net::read_socket(socket_, buffer_.data(), buffer_.size(), 0);
    next_ = 0;
    end_ = static_cast<size_t>(std::max<ssize_t>(count, 0));
    return count > 0;
  }

  const socket_t socket_;
  const double write_seconds_;
  Stopwatch reading_;
  double read_seconds_ = 0;
  size_t allowance_ = 0;
  std::array<char, size_t{16} << 10> buffer_;
  size_t next_ = 0;
  size_t end_ = 0;
};

struct Shared {
  HttpLimits limits;
  Connections connections;
  std::atomic<size_t> body_bytes = 0;
};

ApiError too_slow(const HttpLimits& limits) {
  return {408, "request_timeout", format_text("the request did not arrive within {} s", limits.read_seconds)};
}

// One request and its response.
class Exchange final : public Request {
 public:
  Exchange(Shared& shared, Connections::Place& place, TimedStream& stream)
      : shared_(shared), place_(place), stream_(stream) {}
  ~Exchange() override {
    Exchange::release_body();
    shared_.connections.wait_again(place_);
  }

  void take_head(httplib::Request& head) {
    head_ = &head;
    method = head.method;
    path = head.path;
    // Keeps httplib from serving ranges and WebSockets, and from reading a body that nobody asked for.
    head.ranges.clear();
    head.headers.erase("Upgrade");
    head.body_consumed_ = true;
    unread_ = head.has_header("Transfer-Encoding") || head.get_header_value("Content-Length", "0") != "0";
    stream_.allow(kUnlimited);
  }

  // Why httplib itself refused the request.
  ApiError head_error(int status) const {
    if (stream_.timed_out()) return too_slow(shared_.limits);
    if (stream_.exhausted()) {
      return {431, "head_too_large", format_text("the headers are over {}", format_bytes(shared_.limits.head_bytes))};
    }
    return {status, "invalid_request", "the request is not valid HTTP/1.1, or one of its lines is over 8 KiB"};
  }

  bool left_input_unread() const { return unread_; }

  std::string header(const char* name) const override { return head_->get_header_value(name); }

  std::string read_body() override {
    std::string body = unread_ ? receive() : "";
    unread_ = false;
    if (!shared_.connections.start_work(place_)) {
      throw ApiError(503, "overloaded", "the server is at work on too many requests; try again");
    }
    return body;
  }

  void release_body() override {
    // Its JSON may have been a great many small blocks, which the heap would keep.
    if (counted_ >= kMebibyte) os::trim_heap();
    shared_.body_bytes -= std::exchange(counted_, 0);
  }

  void check_wanted() override {
    constexpr double kInterval = 0.02;
    if (shared_.connections.stopping()) throw ApiError(503, "shutting_down", "the server is shutting down");
    if (checked_.seconds() < kInterval) return;
    checked_.lap();
    if (!net::is_socket_alive(stream_.socket())) {
      throw ApiError(ApiError::kClientLeft, "client_left", "the client closed its connection");
    }
  }

  bool failed = false;  // httplib then tells the client that the connection closes

 private:
  std::string receive() {
    if (const std::string encoding = header("Content-Encoding"); !encoding.empty() && encoding != "identity") {
      throw ApiError(415, "unsupported_encoding", "Content-Encoding is not supported; send the body uncompressed");
    }
    if (head_->has_header("Transfer-Encoding") && !net::is_chunked_transfer_encoding(head_->headers)) {
      throw ApiError(400, "invalid_request", "the only Transfer-Encoding that is supported is chunked");
    }
    check_size(head_->get_header_value_u64("Content-Length"));
    std::string body;
    const auto append = [&](const char* bytes, size_t count, size_t /*offset*/, size_t /*total*/) {
      check_size(body.size() + count);
      count_in_flight(body.size() + count);
      body.append(bytes, count);
      return true;
    };
    int status = 0;
    if (net::read_content(stream_, *head_, kUnlimited, status, nullptr, append, false)) return body;
    if (stream_.timed_out()) throw too_slow(shared_.limits);
    throw ApiError(400, "invalid_request", "the body does not match its Content-Length or its chunks' sizes");
  }

  void check_size(size_t bytes) const {
    if (bytes <= shared_.limits.body_bytes) return;
    throw ApiError(413, "request_too_large",
                   format_text("the body is over {}; send less", format_bytes(shared_.limits.body_bytes)));
  }

  // Only bytes that have arrived count, so a client cannot reserve room by announcing a size.
  void count_in_flight(size_t bytes) {
    if (bytes <= shared_.limits.small_body_bytes) return;
    const size_t in_flight = shared_.body_bytes += bytes - std::exchange(counted_, bytes);
    if (in_flight <= shared_.limits.all_bodies_bytes) return;
    release_body();
    throw ApiError(503, "overloaded", "the server is receiving too many large requests; try again");
  }

  Shared& shared_;
  Connections::Place& place_;
  TimedStream& stream_;
  httplib::Request* head_ = nullptr;
  bool unread_ = true;
  size_t counted_ = 0;
  Stopwatch checked_;
};

// httplib's handlers get no argument of ours, but run on the connection's thread.
thread_local Exchange* current_exchange = nullptr;

void fill(httplib::Response& target, Response response) {
  target.status = response.status;
  for (const auto& [name, value] : response.headers) target.set_header(name, value);
  if (!response.stream) return target.set_content(std::move(response.body), response.content_type);
  target.set_chunked_content_provider(
      response.content_type, [stream = std::move(response.stream)](size_t /*offset*/, httplib::DataSink& sink) {
        // An empty write would end the stream.
        stream([&](std::string_view bytes) { return bytes.empty() || sink.write(bytes.data(), bytes.size()); });
        sink.done();
        return true;
      });
}

// Hands each accepted socket straight to process_and_close_socket.
struct NoQueue final : httplib::TaskQueue {
  bool enqueue(std::function<void()> task) override {
    try {
      task();
      return true;
    } catch (const std::bad_alloc&) {
      return false;
    }
  }
  void shutdown() override {}
};

}  // namespace

class Listener::Server final : public httplib::Server {
 public:
  Server(size_t max_requests, const HttpLimits& limits, Listener::Handler handler)
      : shared_{.limits = limits, .connections = {max_requests + limits.spare_requests, limits.spare_connections}} {
    new_task_queue = [] { return new NoQueue; };
    set_tcp_nodelay(true);
    // Its default, SO_REUSEPORT, would let two servers share a port.
    set_socket_options([](socket_t socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
    set_keep_alive_timeout(static_cast<time_t>(limits.idle_seconds));
    set_keep_alive_max_count(std::numeric_limits<int>::max());
    set_default_headers({{"X-Content-Type-Options", "nosniff"}, {"Cache-Control", "no-cache"}});
    set_pre_routing_handler([handler = std::move(handler)](const httplib::Request&, httplib::Response& response) {
      fill(response, handler(*current_exchange));
      return HandlerResponse::Handled;
    });
    set_error_handler([](const httplib::Request&, httplib::Response& response) {
      current_exchange->failed = true;
      if (!response.body.empty()) return HandlerResponse::Unhandled;
      fill(response, error_response(current_exchange->head_error(response.status), Dialect::OpenAi));
      return HandlerResponse::Handled;
    });
  }

  ~Server() override {
    // In this order, since httplib drops the streams that start once it has stopped.
    shared_.connections.stop();
    if (acceptor_.joinable()) {
      stop();
      acceptor_.join();
    } else if (svr_sock_ != INVALID_SOCKET) {
      net::close_socket(svr_sock_);
    }
  }

  void bind(const std::string& host, int wanted_port) {
    errno = 0;
    port = wanted_port == 0 ? bind_to_any_port(host) : bind_to_port(host, wanted_port) ? wanted_port : -1;
    if (port >= 0) return;
    if (errno == EADDRINUSE) throw InputError("port {} of {} is in use; choose another with --port", wanted_port, host);
    throw InputError("cannot listen on port {} of {}; check --host and --port", wanted_port, host);
  }

  void start() {
    acceptor_ = std::thread([this] {
      if (!listen_after_bind()) notice("stopped accepting connections: {}", std::generic_category().message(errno));
    });
    wait_until_ready();
  }

  int port = 0;

 private:
  bool process_and_close_socket(socket_t socket) override {
    shared_.connections.add({.serve = [this, socket](Connections::Place& place) { serve(socket, place); },
                             .interrupt = [socket] { net::shutdown_socket(socket); },
                             .close = [socket] { net::close_socket(socket); }});
    return true;
  }

  void serve(socket_t socket, Connections::Place& place) {
    const HttpLimits& limits = shared_.limits;
    TimedStream stream(socket, limits.write_seconds);
    bool closing = false;
    bool unread = false;
    while (!closing && !shared_.connections.stopping()) {
      stream.set_deadline(limits.idle_seconds);
      if (!stream.wait_readable()) return;
      stream.set_deadline(limits.read_seconds);
      stream.allow(limits.head_bytes);
      Exchange exchange(shared_, place, stream);
      current_exchange = &exchange;
      const auto take_head = [&](httplib::Request& head) { exchange.take_head(head); };
      const bool answered = process_request(stream, "", 0, "", 0, false, closing, take_head);
      current_exchange = nullptr;
      if (!answered) return;
      unread = exchange.left_input_unread();
      closing = closing || unread || exchange.failed;
    }
    if (unread && !stream.timed_out()) stream.discard_input(limits.read_seconds);
  }

  Shared shared_;
  std::thread acceptor_;
};

Listener::Listener(const std::string& host, int port, size_t max_requests, const HttpLimits& limits, Handler handler)
    : server_(std::make_unique<Server>(max_requests, limits, std::move(handler))) {
  server_->bind(host, port);
}

Listener::~Listener() = default;

void Listener::start() { server_->start(); }
int Listener::port() const { return server_->port; }

}  // namespace ferrule::server
