#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __APPLE__
#include <crt_externs.h>

#include "core/os_macos.h"
#else
#include <sys/prctl.h>
#endif

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <system_error>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/log_relay.h"
#include "core/os.h"
#include "core/process.h"
#include "core/rank_process.h"
#include "core/stopwatch.h"

namespace ferrule::os {
namespace {

[[noreturn]] void cannot_start(int code) {
  throw Error("cannot start a process: {}", std::generic_category().message(code));
}

// `descriptors` maps the child's to ours.
int spawn(const char* file, std::vector<std::string> arguments, const std::map<int, int>& descriptors,
          const std::map<std::string, std::string>& defaults = {}, std::span<const std::string_view> secrets = {}) {
#ifdef __APPLE__
  char** variables = *_NSGetEnviron();
#else
  char** variables = environ;
#endif
  std::vector<char*> words;
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);
  std::vector<std::string> added;
  for (const auto& [name, value] : defaults) {
    if (std::getenv(name.c_str()) == nullptr) added.push_back(name + '=' + value);
  }
  std::vector<char*> settings;
  for (std::string& setting : added) settings.push_back(setting.data());
  for (; *variables != nullptr; ++variables) {
    const std::string_view name(*variables, std::strcspn(*variables, "="));
    if (std::ranges::count(secrets, name) == 0) settings.push_back(*variables);
  }
  settings.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const auto& [theirs, ours] : descriptors) posix_spawn_file_actions_adddup2(&actions, ours, theirs);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t pid = 0;
  const int failure = posix_spawn(&pid, file, &actions, &attributes, words.data(), settings.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) cannot_start(failure);
  return pid;
}

// Leaves the process to be reaped. Without `waits`, si_pid is 0 while it runs.
siginfo_t ending_of(int pid, bool waits) {
  siginfo_t ending{};
  const int options = WEXITED | WNOWAIT | (waits ? 0 : WNOHANG);
  while (waitid(P_PID, static_cast<id_t>(pid), &ending, options) != 0 && errno == EINTR) continue;
  return ending;
}

std::string described(const siginfo_t& ending) {
  const bool killed = ending.si_code == CLD_KILLED || ending.si_code == CLD_DUMPED;
  return (killed ? Exit{.signal = ending.si_status} : Exit{.status = ending.si_status}).described();
}

// The end to read, then the end to write. Not sockets, which a program cannot open again as /dev/stdin.
std::pair<Socket, Socket> open_pipe() {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) cannot_start(errno);
  for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
  return {Socket(ends[0]), Socket(ends[1])};
}

struct KilledAtEnd {
  int pid;

  ~KilledAtEnd() {
    kill(-pid, SIGKILL);
    while (waitpid(pid, nullptr, 0) < 0 && errno == EINTR) continue;
  }
};

// So that they can be waited for, and leave no zombies in a container.
void adopt_orphans([[maybe_unused]] bool adopts) {
#ifndef __APPLE__
  prctl(PR_SET_CHILD_SUBREAPER, adopts ? 1 : 0);
#endif
}

#ifndef __APPLE__
std::vector<int> children_of(std::span<const int> parents) {
  std::vector<int> children;
  std::error_code gone;
  for (std::filesystem::directory_iterator entry("/proc", gone); !gone && entry != end(entry); entry.increment(gone)) {
    // "PID (NAME) STATE PARENT ..."
    std::ifstream file(entry->path() / "stat");
    std::string line;
    int own = 0;
    int parent = 0;
    if (!(file >> own) || !std::getline(file, line) || line.rfind(')') + 4 >= line.size()) continue;
    std::from_chars(line.data() + line.rfind(')') + 4, line.data() + line.size(), parent);
    if (std::ranges::count(parents, parent) > 0) children.push_back(own);
  }
  return children;
}
#endif

// Each is stopped before its children are looked for, so that it starts no more.
std::vector<int> stop_with_descendants(int pid) {
  kill(pid, SIGSTOP);
  std::vector<int> family = {pid};
  for (size_t known = 0; std::exchange(known, family.size()) < family.size();) {
    for (const int child : children_of(family)) {
      if (std::ranges::count(family, child) == 0) kill(family.emplace_back(child), SIGSTOP);
    }
  }
  return family;
}

}  // namespace

std::pair<Socket, Socket> socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) cannot_start(errno);
  for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
  return {Socket(ends[0]), Socket(ends[1])};
}

std::string Exit::described() const {
  if (signal == 0) return format_text("ended with status {}", status);
  return format_text("was killed by signal {} ({})", signal, strsignal(signal));
}

bool Exit::crashed() const {
  return std::ranges::count(std::array{SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL}, signal) > 0;
}

Socket::Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

size_t Socket::read_some(std::span<char> target) const {
  for (;;) {
    const ssize_t got = recv(descriptor_, target.data(), target.size(), 0);
    if (got >= 0) return static_cast<size_t>(got);
    if (errno != EINTR) return 0;
  }
}

bool Socket::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (done < 0 && errno != EINTR) return false;
    if (done > 0) bytes.remove_prefix(static_cast<size_t>(done));
  }
  return true;
}

void Socket::shut() const { shutdown(descriptor_, SHUT_RDWR); }

Child::Child(std::span<const std::string> arguments) {
  auto [ours, theirs] = socket_pair();
  std::vector<std::string> words = {program_path().string()};
  words.insert(words.end(), arguments.begin(), arguments.end());
#ifdef __APPLE__
  const char* file = words.front().c_str();
#else
  // Still this very program after an upgrade has replaced its file.
  const char* file = "/proc/self/exe";
#endif
  pid_ = spawn(
      file, words,
      {{STDIN_FILENO, theirs.descriptor()}, {STDOUT_FILENO, log_descriptor()}, {STDERR_FILENO, log_descriptor()}});
  socket_ = std::move(ours);
}

void Child::kill() {
  const std::scoped_lock lock(mutex_);
  if (!reaped_) ::kill(pid_, SIGKILL);
}

std::string Child::wait() {
  const siginfo_t ending = ending_of(pid_, true);
  const std::scoped_lock lock(mutex_);
  waitpid(pid_, nullptr, WNOHANG);
  reaped_ = true;
  return described(ending);
}

Program::Program(std::span<const std::string> command, const std::map<std::string, std::string>& defaults,
                 std::span<const int> passed, std::span<const std::string_view> secrets) {
  auto [ours, theirs] = open_pipe();
  const Socket nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  std::map<int, int> descriptors = {
      {STDIN_FILENO, nothing.descriptor()}, {STDOUT_FILENO, theirs.descriptor()}, {STDERR_FILENO, theirs.descriptor()}};
  for (const int descriptor : passed) descriptors.emplace(kFirstPassed + descriptors.size() - 3, descriptor);
  // From copies, since one of ours may have the number that another is to get.
  std::vector<Socket> copies;
  for (auto& [target, source] : descriptors)
    source = copies.emplace_back(fcntl(source, F_DUPFD_CLOEXEC, kFirstPassed + std::ssize(passed))).descriptor();
  pid_ = spawn(command.front().c_str(), {command.begin(), command.end()}, descriptors, defaults, secrets);
  output_ = std::move(ours);
}

Program::~Program() {
  constexpr double kPatienceSeconds = 5;
  adopt_orphans(true);
  std::vector<int> killed = stop_with_descendants(pid_);
  for (const int pid : killed) kill(pid, SIGKILL);
  const auto gone = [](int pid) { return waitpid(pid, nullptr, WNOHANG) == pid || kill(pid, 0) != 0; };
  for (const Stopwatch watch; !killed.empty() && watch.seconds() < kPatienceSeconds; poll(nullptr, 0, 1))
    std::erase_if(killed, gone);
  adopt_orphans(false);
}

std::optional<std::string> Program::read(double seconds) {
  // Asked first, so that all it printed before it ended is seen below.
  const bool ended = ending_of(pid_, false).si_pid != 0;
  pollfd output{output_.descriptor(), POLLIN, 0};
  if (poll(&output, 1, ended ? 0 : static_cast<int>(1000 * seconds)) <= 0)
    return ended ? std::nullopt : std::optional("");
  std::array<char, 1 << 14> piece{};
  const ssize_t got = ::read(output.fd, piece.data(), piece.size());
  if (got == 0) return std::nullopt;
  return std::string(piece.data(), std::max<ssize_t>(got, 0));
}

Conversation converse(std::span<const std::string> command, std::string_view input, double seconds, size_t most_bytes) {
  auto [their_input, to_them] = open_pipe();
  auto [from_them, their_output] = open_pipe();
  const KilledAtEnd child{
      spawn(command.front().c_str(), {command.begin(), command.end()},
            {{STDIN_FILENO, their_input.descriptor()}, {STDOUT_FILENO, their_output.descriptor()}})};
  their_input = Socket();
  their_output = Socket();
  fcntl(to_them.descriptor(), F_SETFL, O_NONBLOCK);

  Conversation said;
  std::array<char, 1 << 16> piece{};
  for (const Stopwatch watch; watch.seconds() < seconds;) {
    if (stop_requested()) throw Interrupted("stopped");
    if (input.empty()) to_them = Socket();
    // Asked first, so that all it printed before it ended is seen below.
    const siginfo_t ending = ending_of(child.pid, false);
    std::array<pollfd, 2> ends = {{{from_them.descriptor(), POLLIN, 0}, {to_them.descriptor(), POLLOUT, 0}}};
    if (poll(ends.data(), ends.size(), ending.si_pid != 0 ? 0 : from_them.descriptor() < 0 ? 1 : 20) < 0) continue;
    if (ends[1].revents != 0) {
      const ssize_t sent = ::write(to_them.descriptor(), input.data(), input.size());
      input.remove_prefix(sent >= 0 ? sent : errno == EPIPE ? input.size() : 0);
    }
    if (ends[0].revents != 0) {
      const ssize_t got = ::read(from_them.descriptor(), piece.data(), piece.size());
      if (got == 0) from_them = Socket();
      said.output.append(piece.data(), std::max<ssize_t>(got, 0));
      if (said.output.size() > most_bytes) return {said.output, "printed more than " + format_bytes(most_bytes)};
    } else if (ending.si_pid != 0) {
      return {said.output, ending.si_code == CLD_EXITED && ending.si_status == 0 ? "" : described(ending)};
    }
  }
  return {said.output, format_text("did not end within {:g} s", seconds)};
}

Socket join_parent() {
  struct stat input{};
  if (fstat(STDIN_FILENO, &input) != 0 || !S_ISSOCK(input.st_mode)) {
    throw InputError("only ferrule itself starts this command");
  }
  // A child that is suspended or stuck would never see its socket close.
  die_with_parent();
#ifndef __APPLE__
  prctl(PR_SET_NAME, "ferrule-worker");
#endif
  std::vector<int> inherited;
  for (const auto& entry : std::filesystem::directory_iterator("/dev/fd")) {
    inherited.push_back(std::stoi(entry.path().filename().string()));
  }
  for (const int descriptor : inherited) {
    if (descriptor > STDERR_FILENO) close(descriptor);
  }
  return Socket(STDIN_FILENO);
}

void set_environment(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

void unset_environment(const char* name) { unsetenv(name); }

void allow_open_files(size_t count) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= count) return;
  limit.rlim_cur = std::min<rlim_t>(count, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace ferrule::os
