#include "core/os_system.h"

#include "core/error.h"
#include "core/os.h"
#ifdef __APPLE__
#include "core/os_macos.h"
#else
#include "core/os_proc.h"
#endif

namespace ferrule::os {

std::string system_version() {
#ifdef __APPLE__
  return format_text("macOS {} ({})", sysctl_text("kern.osproductversion"), sysctl_text("kern.osversion"));
#else
  return "Linux " + field_of("/proc/sys/kernel/osrelease");
#endif
}

std::filesystem::path cache_folder() {
  return std::filesystem::path(environment("XDG_CACHE_HOME").value_or(environment("HOME").value_or(".") + "/.cache")) /
         "ferrule";
}

}  // namespace ferrule::os
