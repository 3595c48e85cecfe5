#pragma once

#include <map>
#include <span>
#include <string>

#include "ranks/hosts.h"

// Keeping MPI's ports, which take any connection, to the networks between the ranks.
namespace ferrule {

// As the machine that launches the ranks sees them.
struct RankNetwork {
  // `own_host` is this machine as the user named it.
  RankNetwork(const std::string& own_host, std::span<const RankSpec> ranks);

  bool is_local = false;  // all ranks are on this machine
  std::string own_name;   // under which the others reach the launcher; empty to leave that to MPICH
  std::map<std::string, std::string> variables;  // for the launcher and the ranks, unless the user has set them
};

// In a rank, while it has a single thread: names the interfaces that lead to the other hosts to UCX and NCCL.
void choose_interfaces();

}  // namespace ferrule
