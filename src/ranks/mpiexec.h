#pragma once

#include <optional>
#include <span>
#include <string>

#include "core/process.h"
#include "ranks/network.h"

namespace ferrule {

// MPICH's launcher, running `ferrule rank` once for each spec. Destroying it ends all of that on this machine, upon
// which the rest ends too.
class Mpiexec {
 public:
  // What a host may take to start a program.
  static constexpr double kStartSeconds = 8;

  // `own_host` is this machine as the others know it. Throws InputError if there is no launcher.
  Mpiexec(const std::string& own_host, std::span<const RankSpec> ranks, const std::string& flag,
          std::span<const int> passed = {});

  // The next line of any rank or of the launcher, if one comes within that time.
  std::optional<std::string> next_line(double seconds);
  bool ended() const { return ended_; }

 private:
  Mpiexec(const RankNetwork& network, std::span<const RankSpec> ranks, const std::string& flag,
          std::span<const int> passed);

  os::Program program_;
  std::string unread_;
  bool ended_ = false;
};

}  // namespace ferrule
