#pragma once

#include <gtest/gtest.h>

#include "core/os.h"

// Ends a test whose device does not open. Under FERRULE_REQUIRE_GPU=1 that is a failure, so that a machine with a GPU
// cannot pass by skipping.
#define SKIP_WITHOUT_DEVICE(reason)                                                                 \
  do {                                                                                              \
    if (::ferrule::os::environment("FERRULE_REQUIRE_GPU").value_or("0") != "0") FAIL() << (reason); \
    GTEST_SKIP() << (reason);                                                                       \
  } while (false)
