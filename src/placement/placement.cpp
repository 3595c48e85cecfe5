#include "placement/placement.h"

#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "core/quantize.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

// Offloaded weights pass through a slot of this size; a CPU's stays near its last-level cache.
constexpr size_t kCpuSlotBytes = size_t{8} << 20;
constexpr size_t kGpuSlotBytes = size_t{32} << 20;

// A huge matrix gets a larger slot instead, so that planning stays quick whatever a config says.
constexpr int64_t kMostParts = 64;

bool is_frozen_matrix(const Parameter& parameter) {
  return !parameter.trained && (parameter.role == Role::Matrix || parameter.role == Role::Embedding);
}

std::string block_name(const Model& model, const Parameter& parameter) {
  if (model.is_embedding(parameter)) return model.head_is_tied() ? "embedding and head" : "embedding";
  if (const auto layer = parameter.owner.layer_index()) return format_text("layer {}", *layer);
  if (parameter.role == Role::Embedding) return "per-layer embedding";
  return parameter.owner.part == Owner::Part::Embedding ? "input projection" : "head";
}

template <class Visit>
void for_each_run(const Parameter& parameter, Visit visit) {
  for (std::span<const Parameter::Slice> rest = parameter.slices; !rest.empty();) {
    size_t count = 0;
    int64_t rows = 0;
    for (; count < rest.size() && rest[count].format == rest[0].format; ++count) rows += rest[count].size;
    visit(rest.first(count), rows);
    rest = rest.subspan(count);
  }
}

}  // namespace

size_t frozen_bytes(const Parameter& parameter) {
  Arena counter("weights");
  for_each_run(parameter,
               [&](auto slices, int64_t rows) { take_matrix(counter, slices[0].format, rows, parameter.width); });
  return counter.peak();
}

Placement::Placement(ModelSource& source, int threads) : source_(source), threads_(threads), experts_(source, threads) {
  for (Parameter& parameter : source.model().parameters()) {
    if (!is_frozen_matrix(parameter) || !source.model().keeps(parameter)) continue;
    const std::string name = block_name(source.model(), parameter);
    if (blocks_.empty() || blocks_.back().name != name) blocks_.push_back({name});
    blocks_.back().matrices.push_back(&parameter);
    blocks_.back().bytes += frozen_bytes(parameter);
  }
}

void Placement::distribute(std::vector<size_t> room) {
  // An embedding that is not also the head goes last: a token reads one row of it, but all of any other block.
  for (const bool last : {false, true}) {
    for (Block& block : blocks_) {
      const Parameter& first = *block.matrices.front();
      if ((first.role == Role::Embedding && !source_.model().is_head(first)) != last) continue;
      const auto home = std::ranges::find_if(room, [&](size_t bytes) { return bytes >= block.bytes; });
      block.home = home == room.end() ? std::nullopt : std::optional<size_t>(home - room.begin());
      if (block.home) *home -= block.bytes;
    }
  }
  last_home_ = room.empty() ? 0 : room.size() - 1;
  experts_.distribute(room.empty() ? 0 : room.front(), last_home_ > 0 ? room.back() : 0);
}

size_t Placement::held_bytes(size_t home) const {
  const ExpertPlacement::Shares experts = experts_.shares();
  size_t bytes = home == 0 ? experts.device : home == last_home_ ? experts.memory : 0;
  for (const Block& block : blocks_) bytes += block.home == home ? block.bytes : 0;
  return bytes;
}

bool Placement::needs_spill(std::span<const Parameter::Slice> slices) const {
  return !std::ranges::all_of(slices, [&](const auto& slice) { return source_.is_stored_ready(slice); });
}

size_t Placement::spill_bytes() const {
  size_t bytes = experts_.spill_bytes();
  for (const Block& block : blocks_) {
    for (const Parameter* matrix : block.matrices) {
      for_each_run(*matrix, [&](auto slices, int64_t rows) {
        if (!block.home && needs_spill(slices)) bytes += rows * row_bytes(slices[0].format, matrix->width);
      });
    }
  }
  return bytes;
}

void Placement::place(const std::vector<Home>& homes) {
  homes_ = homes;
  runs_.clear();
  Arena& weights = homes.front().context->workspace()[Region::Weights];
  for (Parameter& parameter : source_.model().parameters()) {
    if (parameter.trained || is_frozen_matrix(parameter) || parameter.role == Role::Experts) continue;
    Arena shapes_only("weights");
    Arena& arena = source_.model().keeps(parameter) ? weights : shapes_only;
    parameter.weight = {arena.take(parameter.slices.front().format.dtype, parameter.rows(), parameter.cols())};
  }
  for (const Block& block : blocks_) {
    for (Parameter* matrix : block.matrices) {
      matrix->parts.clear();
      int64_t first_row = 0;
      for_each_run(*matrix, [&](auto slices, int64_t rows) {
        place_run(*matrix, runs_.emplace_back(Run{matrix, slices, rows, block.home}), first_row);
        first_row += rows;
      });
      matrix->weight = {.parts = matrix->parts};
    }
  }
  experts_.place(*homes.front().context, homes.size() > 1 ? homes.back().context : nullptr);
}

void Placement::place_run(Parameter& parameter, Run& run, int64_t first_row) {
  const WeightFormat format = run.slices.front().format;
  if (run.home) {
    const Home& home = homes_.at(*run.home);
    run.held = take_matrix(home.context->workspace()[Region::Weights], format, run.rows, parameter.width);
    if (home.computes) {
      parameter.parts.push_back({first_row, run.held, {}, *run.home > 0 ? home.context : nullptr});
      return;
    }
  }

  Workspace& workspace = homes_.front().context->workspace();
  Device& device = workspace.device();
  const size_t slot_bytes = device.info().accelerator ? kGpuSlotBytes : kCpuSlotBytes;
  // Multiples of 64 rows keep the columns that a part reads and writes aligned.
  const auto fitting = static_cast<int64_t>(slot_bytes / row_bytes(format, parameter.width)) / 64 * 64;
  const int64_t step = std::max(fitting, round_up<int64_t>(ceil_div(run.rows, kMostParts), 64));
  for (int64_t first = 0; first < run.rows; first += step) {
    const auto fetch = [this, &run, &device, first](int64_t row, const WeightMatrix& slot) {
      if (run.home) {
        upload_matrix(device, slot, run.held.row_range(first + row, slot.rows()));
        return;
      }
      const Transfer transfer{slot,
                              [&](int64_t done, const WeightMatrix& host) { run.from_disk(first + row + done, host); }};
      fetcher_.value().load(std::span(&transfer, 1), Loader::OnStop::Finish);
    };
    Arena& slot = workspace[Region::OffloadSlot];
    parameter.parts.push_back(
        {first_row + first, take_matrix(slot, format, std::min(step, run.rows - first), parameter.width), fetch});
    slot.release_to(0);
  }
}

RowReader Placement::joined_reader(const Parameter& parameter, std::span<const Parameter::Slice> slices) const {
  std::vector<std::pair<int64_t, RowReader>> readers;
  for (const auto& slice : slices)
    readers.emplace_back(parameter.is_vector() ? 1 : slice.size, source_.reader(parameter, slice));
  return [readers](int64_t first_row, const WeightMatrix& target) {
    int64_t start = 0;
    for (const auto& [rows, read] : readers) {
      const int64_t first = std::max(first_row, start);
      const int64_t end = std::min(first_row + target.rows(), start + rows);
      if (first < end) read(first - start, target.row_range(first - first_row, end - first));
      start += rows;
    }
  };
}

void Placement::load(const std::filesystem::path& spill_folder) {
  std::vector<std::vector<Transfer>> transfers(homes_.size());
  for (const Parameter& parameter : source_.model().parameters()) {
    if (is_frozen_matrix(parameter) || (parameter.role == Role::Experts && !parameter.trained)) continue;
    if (!source_.model().keeps(parameter)) continue;
    const Tensor& values = parameter.trained ? parameter.master : parameter.weight.value;
    int64_t first = 0;
    for (const Parameter::Slice& slice : parameter.slices) {
      const Tensor own =
          parameter.is_vector() ? values.col_range(first, slice.size) : values.row_range(first, slice.size);
      transfers.front().push_back({unquantized(own), source_.reader(parameter, slice)});
      first += slice.size;
    }
  }
  const auto spill = [&]() -> SpillFile& { return spill_ ? *spill_ : spill_.emplace(spill_folder); };
  experts_.load(spill, transfers.front(), transfers.back());
  for (Run& run : runs_) {
    const RowReader read = joined_reader(*run.parameter, run.slices);
    if (run.home) {
      transfers[*run.home].push_back({run.held, read});
    } else if (needs_spill(run.slices)) {
      run.from_disk = spill().add(run.slices.front().format, run.rows, run.parameter->width, read, threads_);
    } else {
      run.from_disk = read;
    }
  }
  for (size_t home = 0; home < homes_.size(); ++home)
    Loader(homes_[home].context->workspace().device(), threads_).load(transfers[home]);
  fetcher_.emplace(homes_.front().context->workspace().device(), threads_);
}

}  // namespace ferrule
