#pragma once

#include <string>
#include <string_view>

// The text that a person sees in a cell of a workbook.
namespace ferrule::data {

// The code of one of Excel's built-in number formats. Empty, which is General, for any other.
std::string_view builtin_format(int id);

// As the format's code shows it in English. Dates and times depend on the reader's country, so they come as ISO 8601
// has them. A fraction, a power of ten or a condition comes as General does: with up to 15 digits.
std::string number_text(double value, std::string_view code, bool counts_from_1904);

// Decodes the escapes such as _x000D_, and gives \n for every kind of line end.
std::string unescaped_text(std::string text);

}  // namespace ferrule::data
