#pragma once

#include <cstdint>

// Bounds of flags, which the library's options of the same names share.
namespace ferrule::cli {

constexpr int64_t kMaxCount = int64_t{1} << 30;  // of any flag that has no bound of its own
constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kMinContext = 2;
constexpr int64_t kMinAnswerTokens = 1;

}  // namespace ferrule::cli
