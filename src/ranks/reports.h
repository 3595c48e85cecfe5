#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/job_failure.h"
#include "core/process.h"
#include "ranks/hosts.h"
#include "ranks/watch.h"

// What passes between the ranks and the process that launched them. Reports are lines on a rank's standard error,
// which mpiexec carries. Orders go to rank 0, which is on the same machine, over a socket.
namespace ferrule {

enum class RankState : uint8_t { Starting, Working, Waiting, Lost };
const char* name_of(RankState state);

struct RankPulse {
  int pid = 0;
  int keeper_pid = 0;
  RankState state = RankState::Starting;
  bool has_unsaved_work = false;
  size_t resident_bytes = 0;
};

struct RankReport {
  int rank = 0;
  std::variant<RankPulse, Fault, JobFailure, os::Exit> news;

  void fields(auto& io) { io(rank, news); }
};

std::string report_line(const RankReport& report);
// Empty for a line that holds no report.
std::optional<RankReport> report_in(std::string_view line);

// The first order, which rank 0 passes on.
struct Assignment {
  std::vector<RankSpec> ranks;
  std::vector<std::string> arguments;  // the command that all of them run
  std::string hub_token;               // which rank 0 keeps back

  void fields(auto& io) { io(ranks, arguments, hub_token); }
};
struct StopOrder {};
using RankOrder = std::variant<Assignment, StopOrder, Fault>;

// Rank 0's end of that socket comes after its three standard streams.
constexpr int kOrdersDescriptor = os::Program::kFirstPassed + 3;
void send_order(const os::Socket& socket, const RankOrder& order);
// Empty once the other end is gone.
std::optional<RankOrder> read_order(const os::Socket& socket);

}  // namespace ferrule
