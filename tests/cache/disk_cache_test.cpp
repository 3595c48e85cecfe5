#include "cache/disk_cache.h"

#include <gtest/gtest.h>

#include "core/files.h"
#include "support/scratch_folder.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBlockBytes = 8000;
constexpr size_t kRoom = 8192;

std::vector<std::byte> block(uint64_t number) { return {kBlockBytes, static_cast<std::byte>(number)}; }

// Block `number`, as used at that second.
void save(DiskCache& cache, uint64_t number, int second) {
  const std::vector<std::byte> bytes = block(number);
  static const DiskCache::Time kStart = DiskCache::Time::clock::now();
  cache.write({0, number}, kStart + std::chrono::seconds(second), bytes, 0);
  while (cache.finished_writes(true).empty()) continue;
}

bool holds(const DiskCache& cache, uint64_t number) {
  std::vector<std::byte> bytes(kBlockBytes);
  return cache.read({0, number}, bytes) && bytes == block(number);
}

fs::path file_of(const testing::ScratchFolder& folder, uint64_t number) {
  return folder / (BlockKey{0, number}.hex() + ".kv");
}

TEST(DiskCache, BlocksArePrivateInAnyFolder) {
  const testing::ScratchFolder folder;
  fs::permissions(folder.path(), fs::perms::all);
  DiskCache cache(folder.path(), kRoom);
  save(cache, 0, 0);
  EXPECT_EQ(fs::status(file_of(folder, 0)).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST(DiskCache, TwoUsersShareOneCapAndTheOldestGoFirst) {
  const testing::ScratchFolder folder;
  write_file(folder / "notes.kv", "the user's");
  DiskCache first(folder.path(), 4 * kRoom);
  DiskCache second(folder.path(), 4 * kRoom);
  save(first, 0, 100);
  for (int number = 1; number < 9; ++number) save(number % 2 == 0 ? first : second, number, number);
  for (uint64_t number = 0; number < 9; ++number) EXPECT_EQ(holds(first, number), number == 0 || number > 5) << number;
  EXPECT_EQ(read_file(folder / "notes.kv"), "the user's");
}

TEST(DiskCache, ALowerCapAppliesAtTheStartAndLeftoversGo) {
  const testing::ScratchFolder folder;
  {
    DiskCache cache(folder.path(), 4 * kRoom);
    for (int number = 0; number < 4; ++number) save(cache, number, number);
  }
  const fs::path leftover = file_of(folder, 7).replace_extension(".kvpart");
  write_file(leftover, "cut");
  {
    const DiskCache smaller(folder.path(), kRoom);
  }
  EXPECT_FALSE(fs::exists(leftover));
  for (uint64_t number = 0; number < 4; ++number) EXPECT_EQ(fs::exists(file_of(folder, number)), number == 3);
}

TEST(DiskCache, AFileThatIsCutChangedOrAnothersIsAMiss) {
  const testing::ScratchFolder folder;
  DiskCache cache(folder.path(), 8 * kRoom);
  for (int number = 0; number < 4; ++number) save(cache, number, number);
  fs::resize_file(file_of(folder, 0), kBlockBytes);
  std::string changed = read_file(file_of(folder, 1));
  changed[4000] ^= 1;
  write_file(file_of(folder, 1), changed);
  fs::copy_file(file_of(folder, 3), file_of(folder, 2), fs::copy_options::overwrite_existing);
  std::vector<std::byte> bytes(kBlockBytes);
  for (uint64_t number = 0; number < 3; ++number) {
    EXPECT_FALSE(cache.read({0, number}, bytes));
    EXPECT_FALSE(cache.contains({0, number}));
  }
  EXPECT_TRUE(holds(cache, 3));
}

TEST(DiskCache, AFolderThatCannotBeWrittenOnlyMisses) {
  const testing::ScratchFolder folder;
  write_file(folder / "file", "");
  DiskCache cache(folder / "file", 8 * kRoom);
  save(cache, 0, 0);
  EXPECT_FALSE(holds(cache, 0));
}

}  // namespace
}  // namespace ferrule
