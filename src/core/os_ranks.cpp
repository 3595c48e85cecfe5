#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __APPLE__
#include "core/os_macos.h"
#else
#include <sys/prctl.h>
#endif

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "core/error.h"
#include "core/rank_process.h"

namespace ferrule::os {
namespace {

std::atomic<pid_t> kept_child = 0;

utsname system_names() {
  utsname names{};
  uname(&names);
  return names;
}

std::string text_of(const sockaddr* ipv4) {
  std::array<char, INET_ADDRSTRLEN> text{};
  inet_ntop(AF_INET, &reinterpret_cast<const sockaddr_in*>(ipv4)->sin_addr, text.data(), text.size());
  return text.data();
}

}  // namespace

std::string host_name() { return system_names().nodename; }

std::string platform_name() {
  const utsname names = system_names();
  return format_text("{} {}", names.sysname, names.machine);
}

// Only an address of its own can be bound. The socket never listens.
bool is_this_machine(const std::string& host) {
  if (host == "localhost" || host == host_name()) return true;
  const addrinfo wanted{.ai_socktype = SOCK_DGRAM};
  addrinfo* addresses = nullptr;
  if (getaddrinfo(host.c_str(), "0", &wanted, &addresses) != 0) return false;
  bool own = false;
  for (const addrinfo* address = addresses; address != nullptr && !own; address = address->ai_next) {
    const Socket trial(socket(address->ai_family, SOCK_DGRAM, 0));
    own = bind(trial.descriptor(), address->ai_addr, address->ai_addrlen) == 0;
  }
  freeaddrinfo(addresses);
  return own;
}

std::optional<std::string> ipv4_address_of(const std::string& host) {
  const addrinfo wanted{.ai_family = AF_INET, .ai_socktype = SOCK_DGRAM};
  addrinfo* addresses = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &wanted, &addresses) != 0) return std::nullopt;
  std::string address = text_of(addresses->ai_addr);
  freeaddrinfo(addresses);
  return address;
}

// To connect a datagram socket only looks up the route.
std::optional<Route> route_to(const std::string& address) {
  sockaddr_in end{};
  end.sin_family = AF_INET;
  end.sin_port = htons(1);
  auto* const plain = reinterpret_cast<sockaddr*>(&end);
  socklen_t size = sizeof(end);
  const Socket trial(socket(AF_INET, SOCK_DGRAM, 0));
  ifaddrs* interfaces = nullptr;
  if (inet_pton(AF_INET, address.c_str(), &end.sin_addr) != 1 || connect(trial.descriptor(), plain, size) != 0 ||
      getsockname(trial.descriptor(), plain, &size) != 0 || getifaddrs(&interfaces) != 0) {
    return std::nullopt;
  }
  std::optional<Route> route;
  for (const ifaddrs* own = interfaces; own != nullptr && !route; own = own->ifa_next) {
    if (own->ifa_addr == nullptr || own->ifa_addr->sa_family != AF_INET || text_of(own->ifa_addr) != text_of(plain))
      continue;
    const std::string label = own->ifa_name;  // "eth0:1" is a further address of eth0
    route = {text_of(plain), label.substr(0, label.find(':'))};
  }
  freeifaddrs(interfaces);
  return route;
}

std::set<std::string> rdma_ports() {
  namespace fs = std::filesystem;
  std::set<std::string> ports;
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator("/sys/class/infiniband", absent)) {
    for (const fs::path& port : fs::directory_iterator(device / "ports", absent))
      ports.insert(device.filename().string() + ':' + port.filename().string());
  }
  return ports;
}

std::optional<Exit> go_on_as_child() {
  kept_child = fork();
  if (kept_child < 0) throw Error("cannot start a process: {}", std::generic_category().message(errno));
  if (kept_child == 0) {
    die_with_parent();
    return std::nullopt;
  }
#ifndef __APPLE__
  prctl(PR_SET_NAME, "ferrule-keeper");
#endif
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, [](int own) { kill(kept_child, own); });
  int status = 0;
  while (waitpid(kept_child, &status, 0) < 0 && errno == EINTR) continue;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, SIG_DFL);
  return WIFSIGNALED(status) ? Exit{.signal = WTERMSIG(status)} : Exit{.status = WEXITSTATUS(status)};
}

void die_with_parent() {
#ifdef __APPLE__
  start_parent_watchdog();
#else
  prctl(PR_SET_PDEATHSIG, SIGKILL);
#endif
}

void kill_parent() {
  if (const pid_t parent = getppid(); parent > 1) kill(parent, SIGKILL);
}

void request_stop() { kill(getpid(), SIGINT); }

ErrorStream::ErrorStream() : owner_(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0)) {}

void ErrorStream::write(std::string_view line) const {
  while (::write(owner_.descriptor(), line.data(), line.size()) < 0 && errno == EINTR) continue;
}

void adopt_passed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (dup2(Program::kFirstPassed + stream, stream) < 0) throw InputError("only ferrule itself starts this command");
    close(Program::kFirstPassed + stream);
  }
}

void unname_shared_memory([[maybe_unused]] std::string_view prefix) {
#ifndef __APPLE__  // which has no /dev/shm
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const size_t path = line.find(format_text("/dev/shm/{}", prefix));
    if (path != std::string::npos) unlink(line.c_str() + path);
  }
#endif
}

}  // namespace ferrule::os
