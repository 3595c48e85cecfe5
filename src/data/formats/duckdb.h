#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "core/os.h"

// The part of DuckDB's stable C interface that we call. conda-forge's library comes without its header.
namespace ferrule::data::duckdb {

using Handle = void*;  // any of its opaque pointers

struct Result {
  std::array<uint64_t, 6> opaque{};
};

struct String {
  uint32_t length;
  std::array<char, 4> start;  // a short text runs on from here, over the pointer
  const char* pointer;

  std::string_view view() const {
    return {length <= 12 ? reinterpret_cast<const char*>(this) + sizeof(length) : pointer, length};
  }
};

// Calls duckdb_NAME. A status is an int, and 0 for success. Throws Error if the library does not load.
template <class Returned = int, class... Arguments>
Returned call(const std::string& name, Arguments... arguments) {
#ifdef __APPLE__
  constexpr const char* kLibrary = "libduckdb.dylib";
#else
  constexpr const char* kLibrary = "libduckdb.so";
#endif
  void* function = os::load_symbol(kLibrary, ("duckdb_" + name).c_str());
  return reinterpret_cast<Returned (*)(Arguments...)>(function)(arguments...);
}

// A value that the function of that name destroys.
template <class Value = Handle>
class Owned {
 public:
  explicit Owned(const char* destroyer, Value own = {}) : value(own), destroyer_(destroyer) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { call<void>(destroyer_, &value); }  // NOLINT(bugprone-exception-escape): the library is loaded by now

  Value value;

 private:
  std::string destroyer_;
};

}  // namespace ferrule::data::duckdb
