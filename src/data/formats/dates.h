#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "core/error.h"

namespace ferrule::data {

constexpr int64_t kSecondsADay = 86'400;

// As in "2026-01-31", for a day that counts from 1970.
inline std::string date_text(int64_t day) {
  const std::chrono::year_month_day date{std::chrono::sys_days(std::chrono::days(day))};
  return format_text("{:04}-{:02}-{:02}", static_cast<int>(date.year()), static_cast<unsigned>(date.month()),
                     static_cast<unsigned>(date.day()));
}

// As in "09:30:00".
inline std::string time_text(int64_t seconds) {
  return format_text("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

}  // namespace ferrule::data
