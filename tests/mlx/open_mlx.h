#pragma once

#include <cstdlib>
#include <string>

#include "backend/open_device.h"
#include "core/os.h"

namespace ferrule::testing {

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name), before_(os::environment(name).value_or("")) {
    setenv(name, value, 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { setenv(name_, before_.c_str(), 1); }

 private:
  const char* name_;
  std::string before_;
};

inline std::unique_ptr<Device> open_mlx_with(const char* variable, const char* value) {
  const ScopedVariable set(variable, value);
  return open_device("mlx", 1);
}

}  // namespace ferrule::testing
