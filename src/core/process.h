#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

// Running this program again as a child, or a user's program, and talking to it.
namespace ferrule::os {

// One end of a socket pair. One thread may read while another writes. Both block.
class Socket {
 public:
  explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept;
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  int descriptor() const { return descriptor_; }
  // Returns 0 once the other end is gone.
  size_t read_some(std::span<char> target) const;
  // False if the other end is gone.
  bool write(std::string_view bytes) const;
  // Ends it also for the processes that have inherited it.
  void shut() const;

 private:
  int descriptor_;
};

std::pair<Socket, Socket> socket_pair();

// How a process ended.
struct Exit {
  int status = 0;
  int signal = 0;

  // Such as "was killed by signal 9 (Killed)".
  std::string described() const;
  // By a fault of its own, rather than from outside.
  bool crashed() const;
};

// The child is in a session of its own, out of reach of the terminal's signals, and prints to log_descriptor().
// The thread that starts it must live until wait() has returned.
class Child {
 public:
  explicit Child(std::span<const std::string> arguments);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() = default;

  int pid() const { return pid_; }
  const Socket& socket() const { return socket_; }
  // Any thread may call it at any time.
  void kill();
  // Describes its Exit.
  std::string wait();

 private:
  Socket socket_;
  int pid_ = 0;
  std::mutex mutex_;
  bool reaped_ = false;  // the pid may then be another process's
};

// What such a child calls first. It closes all else that was inherited. Throws InputError in any other process.
Socket join_parent();

// Another program in a session of its own, without input. It is killed in the end, with all that it started.
class Program {
 public:
  static constexpr int kFirstPassed = 100;

  // It gets the `passed` descriptors from kFirstPassed on, and those `defaults` that the environment lacks. The
  // `secrets` are variables that it does not get.
  Program(std::span<const std::string> command, const std::map<std::string, std::string>& defaults,
          std::span<const int> passed = {}, std::span<const std::string_view> secrets = {});
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  // Some of its output and errors, or none after that long. Empty once it has ended and all is read.
  std::optional<std::string> read(double seconds);

 private:
  Socket output_;
  int pid_ = 0;
};

struct Conversation {
  std::string output;
  std::string failure;  // such as "ended with status 1"; empty if it ended well
};

// Runs a program on `input`, and collects what it prints. Its errors go to ours. It is killed, with all that it
// started, once it ends, takes too long or prints too much, and on a stop signal, which throws Interrupted.
Conversation converse(std::span<const std::string> command, std::string_view input, double seconds, size_t most_bytes);

// Both only while the process has a single thread.
void set_environment(const char* name, const std::string& value);
void unset_environment(const char* name);
// As far as the system lets this process.
void allow_open_files(size_t count);

}  // namespace ferrule::os
