#include <nlohmann/json.hpp>

#include "backend/open_device.h"
#include "check/agreement.h"
#include "check/first_use.h"
#include "check/speeds.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "core/error.h"
#include "core/os_system.h"

namespace ferrule::cli {
namespace {

// Both return the same as text.
std::string describe_findings(const std::vector<check::Finding>& findings, Json& result) {
  constexpr const char* kRow = "  {:<24}{:<11}{:>9}{:>10}{:>10}\n";
  std::string text = format_text(kRow, "largest error", "", name_of(check::kTypes[0]), name_of(check::kTypes[1]),
                                 name_of(check::kTypes[2]));
  for (const auto& [family, failure, deviations, slow_paths] : findings) {
    Json own = {{"family", family}, {"agrees", failure.empty()}, {"slow_paths", slow_paths}};
    std::array<std::string, check::kTypes.size()> cells;
    for (size_t type = 0; type < cells.size(); ++type) {
      own["errors"][std::string(name_of(check::kTypes[type]))] = deviations[type];
      cells[type] = format_text("{:.1e}", deviations[type]);
    }
    text += format_text(kRow, family, failure.empty() ? "agrees" : "DISAGREES", cells[0], cells[1], cells[2]);
    if (!failure.empty()) {
      own["failure"] = failure;
      text += format_text("    {}\n", failure);
    }
    for (const std::string& reason : slow_paths) text += format_text("    slow: {}\n", reason);
    result["check"].push_back(std::move(own));
  }
  return text;
}

std::string describe_speeds(const std::vector<check::Speed>& speeds, Json& result) {
  std::string text = "  speed in bfloat16\n";
  for (const auto& [name, value, unit, failure] : speeds) {
    result["speeds"].push_back({{"name", name}, {"value", failure.empty() ? Json(value) : Json()}, {"unit", unit}});
    text += failure.empty() ? format_text("  {:<24}{:>10.2f} {}\n", name, value, unit)
                            : format_text("  {:<24}failed: {}\n", name, failure);
  }
  return text;
}

struct Report {
  bool checks = false;
  Json result = {{"version", FERRULE_VERSION}, {"system", os::system_version()}, {"devices", Json::array()}};
  std::string text = format_text("ferrule {} on {}\n", FERRULE_VERSION, os::system_version());
  std::string disagreements;

  void add(Device& device) {
    const DeviceInfo& facts = device.info();
    const size_t available = device.available_bytes();
    Json own = {{"name", facts.name},
                {"description", facts.description},
                {"memory_pool", facts.memory_pool},
                {"total_bytes", facts.total_bytes},
                {"available_bytes", available}};
    text += format_text("{}: {}; {} free of {}\n", facts.name, facts.description, format_bytes(available),
                        format_bytes(facts.total_bytes));
    if (checks) {
      const std::vector<check::Finding> findings = check::compare_all(device, check::Form::Long);
      const std::string families = check::disagreeing(findings);
      if (facts.name != "cpu") check::record_verdict(facts, families);
      if (!families.empty())
        disagreements += format_text("{}{} disagrees in {}", disagreements.empty() ? "" : "; ", facts.name, families);
      text += describe_findings(findings, own);
      text += describe_speeds(check::measure_speeds(device), own);
    }
    result["devices"].push_back(std::move(own));
  }

  void add_all() {
    add(*open_device("cpu"));
    std::string reasons;
    for (const std::string& backend : accelerator_backends()) {
      for (int index = 0;; ++index) {
        std::unique_ptr<Device> device;
        try {
          device = open_device(device_name(backend, index));
        } catch (const InputError& error) {
          if (index > 0) break;
          result[backend + "_unavailable"] = error.what();
          reasons += format_text("{}{}", reasons.empty() ? "" : ", and ", error.what());
          break;
        }
        add(*device);
      }
    }
    if (result["devices"].size() == 1) text += format_text("No GPU is used, since {}\n", reasons);
  }
};

}  // namespace

void info(Invocation& call) {
  Report report;
  std::string device;
  settings::Table table;
  table.group("Devices");
  table.toggle("--check", report.checks, "Compare each family of kernels with the CPU's, and measure speeds");
  table.text("--device", "NAME", device, "Only this one: " + known_device_names()).by_default("all");
  if (!call.parse(table)) return;

  if (device.empty()) {
    report.add_all();
  } else {
    report.add(*open_device(device));
  }
  if (report.checks) {
    report.result["agrees"] = report.disagreements.empty();
    report.text += report.disagreements.empty() ? "All kernels agree with the CPU's plainest.\n"
                                                : format_text("The check failed: {}.\n", report.disagreements);
  }
  print(call.json ? json_text(report.result) + '\n' : report.text);
  call.failed = !report.disagreements.empty();
}

}  // namespace ferrule::cli
