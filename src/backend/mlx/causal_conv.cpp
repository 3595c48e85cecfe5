#include <mlx/transforms.h>

#include "backend/mlx/kernels.h"
#include "backend/mlx/sequences.h"

// Channels are independent, so a long sequence is cut along them.
namespace ferrule::mlx {
namespace {

using kernel::CausalConv;

// Of the bias, and then a shifted x and its weights for each tap.
Arrays sum_of_taps(const Arrays& in) {
  array sum = in[0];
  for (size_t i = 1; i < in.size(); i += 2) sum = sum + in[i] * in[i + 1];
  return {sum};
}

Arrays silu_of_taps(const Arrays& in) {
  const array sum = sum_of_taps(in).front();
  return {sum * mx::sigmoid(sum)};
}

// `extended` is x [sequences, tokens, channels] after the taps - 1 rows before it.
array convolve(const CausalConv& call, const array& extended, const array& weight, const array& bias, DType type,
               const LazyMemory& memory) {
  const int64_t taps = call.taps();
  const Arrays weights = mx::split(weight, static_cast<int>(taps), 0);
  Arrays inputs = {bias};
  for (int64_t tap = 0; tap < taps; ++tap) {
    inputs.push_back(part(extended, 1, tap, extended.shape(1) - (taps - 1)));
    inputs.push_back(weights[tap]);
  }
  return memory.apply(call.silu ? silu_of_taps : sum_of_taps, type, inputs);
}

// A channel's taps are neighbours.
Tensor taps_of(const CausalConv& call, const Tensor& weight, Piece channels) {
  return weight ? channels.rows(weight.reshaped(call.x.cols, call.taps())) : weight;
}

array read_bias(LazyMemory& memory, const CausalConv& call, Piece channels) {
  return call.bias ? memory.read(channels.cols(call.bias)) : array(0.0F);
}

array read_group(LazyMemory& memory, const Tensor& all, const SequenceGroup& group, Piece channels) {
  return memory.read(channels.cols(group.rows().rows(all)), dims(group.sequences.count, group.length, channels.count));
}

array no_history(const CausalConv& call, const SequenceGroup& group, Piece channels) {
  return mx::zeros(dims(group.sequences.count, call.taps() - 1, channels.count));
}

array read_history(LazyMemory& memory, const CausalConv& call, const SequenceGroup& group, Piece channels) {
  if (group.is_new) return no_history(call, group, channels);
  const Tensor& states = call.sequences.states;
  const array all = memory.read(states, dims(states.rows, call.taps() - 1, call.x.cols));
  return mx::take(part(all, 2, channels.first, channels.count),
                  memory.read_flat(group.sequences.cols(call.sequences.sources)), 0);
}

void store_history(LazyMemory& memory, const CausalConv& call, const SequenceGroup& group, Piece channels,
                   const array& extended) {
  const array targets = memory.read_flat(group.sequences.cols(call.sequences.targets));
  const int64_t together = channels.count == call.x.cols ? call.taps() - 1 : 1;
  std::vector<RowCopy> copies;
  for (int64_t row = 0; row < call.taps() - 1; row += together) {
    copies.push_back({mx::flatten(part(extended, 1, group.length + row, together), 1, 2),
                      call.sequences.states.col_range(row * call.x.cols + channels.first, together * channels.count),
                      targets});
  }
  memory.store(copies);
}

void for_each_piece(const CausalConv& call, int64_t copies, LazyMemory& memory,
                    const std::function<void(const SequenceGroup&, Piece channels)>& work) {
  const auto channel_bytes = [&](int64_t length) { return copies * float_bytes(length + call.taps()); };
  const auto bytes_of = [&](int64_t length) { return call.x.cols * channel_bytes(length); };
  const kernel::Recurrence& sequences = call.sequences;
  for (const SequenceGroup& group :
       group_sequences(memory, sequences.positions, sequences.states ? sequences.offsets : Tensor(), bytes_of)) {
    memory.in_pieces(call.x.cols, group.sequences.count * channel_bytes(group.length),
                     [&](Piece channels) { work(group, channels); });
  }
}

}  // namespace

void run(const CausalConv& call, LazyMemory& memory) {
  for_each_piece(call, 2 * call.taps() + 6, memory, [&](const SequenceGroup& group, Piece channels) {
    const array extended =
        mx::concatenate({read_history(memory, call, group, channels), read_group(memory, call.x, group, channels)}, 1);
    memory.write(channels.cols(group.rows().rows(call.y)),
                 convolve(call, extended, memory.read_transposed(taps_of(call, call.weight, channels)),
                          read_bias(memory, call, channels), call.y.dtype, memory));
    if (call.sequences.states) store_history(memory, call, group, channels, extended);
  });
}

void run(const kernel::CausalConvBackward& call, LazyMemory& memory) {
  const CausalConv& forward = call.forward;
  for_each_piece(forward, 7 * forward.taps() + 12, memory, [&](const SequenceGroup& group, Piece channels) {
    const auto function = [&](const Arrays& in) -> Arrays {
      const array extended = mx::concatenate({no_history(forward, group, channels), in[0]}, 1);
      return {convolve(forward, extended, mx::transpose(in[1]), in[2], DType::F32, memory)};
    };
    const Arrays inputs = {wide(read_group(memory, forward.x, group, channels)),
                           wide(memory.read(taps_of(forward, forward.weight, channels))),
                           wide(read_bias(memory, forward, channels))};
    const Arrays gradients =
        mx::vjp(function, inputs, Arrays{wide(read_group(memory, call.dy, group, channels))}).second;
    memory.add_to(taps_of(forward, call.dweight, channels), gradients[1]);
    if (forward.bias) memory.add_to(channels.cols(call.dbias), gradients[2]);
    memory.write(channels.cols(group.rows().rows(call.dx)), gradients[0]);
  });
}

}  // namespace ferrule::mlx
