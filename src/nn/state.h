#pragma once

#include <cstddef>
#include <cstdint>

namespace ferrule {

// What a token mixer remembers of a sequence while generating.
struct MixerState {
  enum class Kind : uint8_t {
    Paged,      // a row for each token
    Window,     // a row for each of the last `window` tokens
    Recurrent,  // one float32 row for the whole sequence
  };

  Kind kind = Kind::Paged;
  int64_t width = 0;     // of a row
  int64_t head_dim = 0;  // elements that share a scale in a quantized cache; 0 if it has no such form
  int64_t window = 0;    // the keys that a query sees, its own included
  size_t layer = 0;
  size_t last_layer = 0;  // later than `layer` if other layers share the state

  // With a `window` of 0, every token is kept.
  static MixerState per_token(int64_t width, int64_t head_dim = 0, int64_t window = 0) {
    return {window > 0 ? Kind::Window : Kind::Paged, width, head_dim, window};
  }
  static MixerState recurrent(int64_t width) { return {Kind::Recurrent, width}; }
};

}  // namespace ferrule
