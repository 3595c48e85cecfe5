#pragma once

#include <algorithm>
#include <variant>

#include "generate/step_runner.h"

// What the first stage of a pipeline tells each later one. A stage obeys in order, so a block may be used again as
// soon as the command that frees it is sent.
namespace ferrule::stage {

// It then takes a Border from the stage before. The last stage answers with Results.
struct Step {
  struct Piece {
    std::vector<int32_t> tokens;
    int64_t position = 0;
    std::vector<BlockTable> tables;
    std::optional<int64_t> adapter_slot;
    StepRunner::Wanted wanted = StepRunner::Wanted::Nothing;
    StepRunner::Scored scored;
    StepRunner::Recurrence recurrence;

    void fields(auto& io) { io(tokens, position, tables, adapter_slot, wanted, scored, recurrence); }
  };

  std::vector<Piece> pieces;
  Draws draws;  // for the last stage alone

  void fields(auto& io) { io(pieces, draws); }
};

struct Copy {
  size_t group = 0;
  CacheBlocks::Move move;
};

// It answers with its part of each of these blocks.
struct Store {
  size_t group = 0;
  std::vector<int32_t> blocks;

  void fields(auto& io) { io(group, blocks); }
};

// It answers with no bytes, once it has put these there.
struct Restore {
  size_t group = 0;
  std::vector<int32_t> blocks;
  std::string bytes;

  void fields(auto& io) { io(group, blocks, bytes); }
};

// A message follows for each matrix that AdapterSlots::fill() asks for. An empty one calls the rest off.
struct FillAdapter {
  int64_t slot = 0;
  AdapterSlots::Shapes shapes;

  void fields(auto& io) { io(slot, shapes); }
};

using Command = std::variant<Step, Copy, Store, Restore, FillAdapter>;

// How many blocks are stored or restored at once, given the bytes of one over all stages.
inline size_t blocks_at_once(size_t block_bytes) { return std::max<size_t>(1, (size_t{2} << 20) / block_bytes); }

}  // namespace ferrule::stage
