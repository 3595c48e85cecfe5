#pragma once

#include <string>
#include <string_view>

// Users' text must not steer the terminal that shows it.
namespace ferrule {

// Spells out control characters, marks that reorder text, and bytes that are no UTF-8, as in "\x1b". Line breaks and
// tabs stay.
std::string printable(std::string_view text);

// The same for an error or a notice. Overlong words and lines, and then the whole, lose their middle.
std::string printable_message(std::string_view text);

}  // namespace ferrule
