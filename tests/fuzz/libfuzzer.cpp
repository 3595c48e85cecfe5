// libFuzzer's entry points for the target that FERRULE_FUZZ_TARGET names. scripts/sanitize.py builds and runs them.

#include <cstdint>
#include <ctime>
#include <string>

#include "core/error.h"
#include "core/files.h"
#include "fuzz/mutator.h"
#include "support/scratch_folder.h"

namespace ferrule::fuzz {
namespace {

const Target& target() {
  static const Target chosen = FERRULE_FUZZ_TARGET();
  return chosen;
}

void write_seeds(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder / "corpus");
  for (size_t index = 0; index < target().seeds.size(); ++index) {
    write_file(folder / "corpus" / format_text("seed-{}", index), target().seeds[index]);
  }
  std::string dictionary;
  for (const std::string& word : target().words) {
    dictionary += '"';
    for (const char byte : word) dictionary += format_text("\\x{:02x}", static_cast<uint8_t>(byte));
    dictionary += "\"\n";
  }
  write_file(folder / "dictionary", dictionary);
}

}  // namespace

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

// --seeds=FOLDER writes FOLDER/corpus and FOLDER/dictionary before libFuzzer, which ignores the flag, reads them.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  constexpr std::string_view kFlag = "--seeds=";
  for (const std::string_view argument : std::span(*arguments, static_cast<size_t>(*count))) {
    if (argument.starts_with(kFlag)) write_seeds(argument.substr(kFlag.size()));
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  if (seed % 3 == 0) return LLVMFuzzerMutate(data, size, max_size);
  static const Mutator mutator(target());
  char* letters = reinterpret_cast<char*>(data);
  return mutator.mutated({letters, size}, seed).copy(letters, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const testing::ScratchFolder folder;
  const std::clock_t start = std::clock();
  refusal_of(target(), {reinterpret_cast<const char*>(data), size}, folder.path());
  // libFuzzer's own timeout counts wall time, which says little on a busy machine.
  require(std::clock() - start < 5 * CLOCKS_PER_SEC, "an input takes under 5 seconds of CPU time");
  return 0;
}

}  // namespace ferrule::fuzz
