#include "core/os_arm.h"

#if defined(__aarch64__) && defined(__APPLE__)

#include <sys/sysctl.h>

ferrule::os::ArmFeatures ferrule::os::arm_features() {
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof(value);
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  return {.dotprod = has("hw.optional.arm.FEAT_DotProd"),
          .i8mm = has("hw.optional.arm.FEAT_I8MM"),
          .bf16 = has("hw.optional.arm.FEAT_BF16") && has("hw.optional.arm.FEAT_FP16")};
}

#elif defined(__aarch64__) && defined(__linux__)

#include <sys/auxv.h>

ferrule::os::ArmFeatures ferrule::os::arm_features() {
  // Older headers lack HWCAP2_I8MM and HWCAP2_BF16.
  constexpr unsigned long kI8mm = 1UL << 13;
  constexpr unsigned long kBf16 = 1UL << 14;
  const unsigned long first = getauxval(AT_HWCAP);
  const unsigned long second = getauxval(AT_HWCAP2);
  return {.dotprod = (first & HWCAP_ASIMDDP) != 0,
          .i8mm = (second & kI8mm) != 0,
          .bf16 = (second & kBf16) != 0 && (first & HWCAP_ASIMDHP) != 0};
}

#else

ferrule::os::ArmFeatures ferrule::os::arm_features() { return {}; }

#endif
