#pragma once

#include "core/dtype.h"

namespace ferrule {

// The value as a tensor of that float type would hold it.
inline float rounded_to(DType dtype, float value) {
  float narrow = 0;
  convert_floats(&value, DType::F32, &narrow, dtype, 1);
  convert_floats(&narrow, dtype, &value, DType::F32, 1);
  return value;
}

}  // namespace ferrule
