#include "core/parse_float.h"

#include <algorithm>
#include <cerrno>
#include <clocale>
#include <cmath>
#include <cstdlib>
#include <string>
#ifdef __APPLE__
#include <xlocale.h>
#endif

namespace ferrule {

std::from_chars_result parse_float(const char* first, const char* last, double& number) {
  // A program that uses the library may have set a locale with a decimal comma.
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  // strtod would also take blank space, a plus sign and hexadecimal numbers.
  if (first == last || *first == '+' || *first <= ' ') return {first, std::errc::invalid_argument};
  const std::string text(first, std::find_if(first, last, [](char letter) { return letter == 'x' || letter == 'X'; }));
  char* end = nullptr;
  errno = 0;
  const double value = strtod_l(text.c_str(), &end, plain);
  const char* stop = first + (end - text.c_str());
  if (stop == first) return {first, std::errc::invalid_argument};
  if (errno == ERANGE && (value == 0 || std::isinf(value))) return {stop, std::errc::result_out_of_range};
  number = value;
  return {stop, std::errc()};
}

}  // namespace ferrule
