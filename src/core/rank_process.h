#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "core/process.h"

// What a process needs of the system as one of several ranks.
namespace ferrule::os {

std::string host_name();
// Such as "Linux x86_64".
std::string platform_name();
bool is_this_machine(const std::string& host);

// Empty if the name has none.
std::optional<std::string> ipv4_address_of(const std::string& host);
struct Route {
  std::string source;  // this machine's address
  std::string interface;
};
// The one that a connection to that IPv4 address would take. Nothing is sent.
std::optional<Route> route_to(const std::string& address);
// Such as "mlx5_0:1".
std::set<std::string> rdma_ports();

// Only while the process has a single thread. It goes on as a child, which gets nothing and dies with the parent.
// The parent passes SIGINT, SIGTERM and SIGHUP on, and gets the child's Exit.
std::optional<Exit> go_on_as_child();
void die_with_parent();
// For the parent of a process that its launcher can no longer reach.
void kill_parent();
// As if SIGINT had come.
void request_stop();

// A copy of the standard error as it is now, which takes whole lines from any thread.
class ErrorStream {
 public:
  ErrorStream();
  void write(std::string_view line) const;

 private:
  Socket owner_;
};

// The first three descriptors that a Program was passed become standard input, output and error.
void adopt_passed_streams();
// Removes the names of the shared memory that this process has mapped, so that it goes when its users do.
void unname_shared_memory(std::string_view prefix);

}  // namespace ferrule::os
