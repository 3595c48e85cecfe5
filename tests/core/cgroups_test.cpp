#include <gtest/gtest.h>

#include <cstdint>
#include <fstream>

#include "core/os_cgroups.h"
#include "support/scratch_folder.h"

namespace ferrule {
namespace {

constexpr size_t kGiB = size_t{1} << 30;

class Cgroups : public ::testing::Test {
 protected:
  void write(const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }
  void set(const std::string& name, size_t value) { write("sys/fs/cgroup/" + name, std::to_string(value)); }

  testing::ScratchFolder root;
};

TEST_F(Cgroups, MemoryHighCountsLikeMemoryMax) {
  write("proc/self/cgroup", "0::/user.slice/job");
  write("sys/fs/cgroup/user.slice/job/memory.max", "max");
  write("sys/fs/cgroup/user.slice/job/memory.high", "max");
  set("user.slice/job/memory.current", kGiB);
  EXPECT_EQ(os::cgroup_available_memory(root.path()), SIZE_MAX);

  set("user.slice/job/memory.high", 3 * kGiB);
  EXPECT_EQ(os::cgroup_available_memory(root.path()), 2 * kGiB);
  set("user.slice/job/memory.max", 2 * kGiB);
  EXPECT_EQ(os::cgroup_available_memory(root.path()), kGiB);
  // Unlike memory.max, it can be exceeded.
  set("user.slice/job/memory.high", kGiB / 2);
  EXPECT_EQ(os::cgroup_available_memory(root.path()), 0);
}

TEST_F(Cgroups, AnAncestorsLimitAppliesAndItsCachedFilesAreFree) {
  write("proc/self/cgroup", "0::/user.slice/job");
  set("user.slice/job/memory.high", 8 * kGiB);
  set("user.slice/memory.high", 4 * kGiB);
  set("user.slice/memory.current", 3 * kGiB);
  write("sys/fs/cgroup/user.slice/memory.stat", "anon 1073741824\ninactive_file 1610612736\nactive_file 536870912");
  EXPECT_EQ(os::cgroup_available_memory(root.path()), 3 * kGiB);
}

TEST_F(Cgroups, TheFirstVersionHasAFolderForEachController) {
  write("proc/self/cgroup", "5:memory:/job\n4:cpu,cpuacct:/job\n3:cpuset:/");
  set("memory/job/memory.limit_in_bytes", 2 * kGiB);
  set("memory/job/memory.usage_in_bytes", kGiB);
  set("cpu,cpuacct/job/cpu.cfs_quota_us", 350'000);
  set("cpu,cpuacct/job/cpu.cfs_period_us", 100'000);
  EXPECT_EQ(os::cgroup_available_memory(root.path()), kGiB);
  EXPECT_EQ(os::cgroup_cores(root.path()), 3);
}

TEST_F(Cgroups, AQuotaLeavesAtLeastOneCore) {
  write("proc/self/cgroup", "0::/");
  write("sys/fs/cgroup/cpu.max", "max 100000");
  EXPECT_EQ(os::cgroup_cores(root.path()), SIZE_MAX);
  write("sys/fs/cgroup/cpu.max", "50000 100000");
  EXPECT_EQ(os::cgroup_cores(root.path()), 1);
}

}  // namespace
}  // namespace ferrule
