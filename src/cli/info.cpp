#include <nlohmann/json.hpp>

#include "backend/open_device.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "core/error.h"

namespace ferrule::cli {

void info(Invocation& call) {
  if (settings::Table table; !call.parse(table)) return;
  Json result = {{"version", FERRULE_VERSION}, {"devices", Json::array()}};
  std::string text = "ferrule " FERRULE_VERSION "\n";
  const auto describe = [&](const std::string& name) {
    const auto device = open_device(name);
    const DeviceInfo& facts = device->info();
    const size_t available = device->available_bytes();
    result["devices"].push_back({{"name", facts.name},
                                 {"description", facts.description},
                                 {"total_bytes", facts.total_bytes},
                                 {"available_bytes", available}});
    text += format_text("{}: {}; {} free of {}\n", facts.name, facts.description, format_bytes(available),
                        format_bytes(facts.total_bytes));
  };

  describe("cpu");
  std::string reasons;
  for (const std::string& backend : accelerator_backends()) {
    int index = 0;
    try {
      for (;; ++index) describe(device_name(backend, index));
    } catch (const InputError& error) {
      if (index > 0) continue;
      result[backend + "_unavailable"] = error.what();
      reasons += format_text("{}{}", reasons.empty() ? "" : ", and ", error.what());
    }
  }
  if (result["devices"].size() == 1) text += format_text("No GPU is used, since {}\n", reasons);
  print(call.json ? json_text(result) + '\n' : text);
}

}  // namespace ferrule::cli
