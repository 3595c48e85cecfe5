#pragma once

namespace ferrule::os {

// The instructions for matrix products that this Arm processor has beyond the baseline. All are false on other
// processors.
struct ArmFeatures {
  bool dotprod = false;
  bool i8mm = false;
  bool bf16 = false;  // with float16 arithmetic
};

ArmFeatures arm_features();

}  // namespace ferrule::os
