#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace ferrule {

// Draws a run's metrics as one HTML page that needs no network and no script. `facts` are labels and values, shown
// as a table. A metrics file that is missing or has broken lines gives a page that says so, never a failed run.
void write_report(const std::filesystem::path& metrics_jsonl, const std::filesystem::path& report_html,
                  const std::vector<std::pair<std::string, std::string>>& facts);

}  // namespace ferrule
