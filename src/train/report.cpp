#include "train/report.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <span>

#include "core/error.h"
#include "core/files.h"
#include "core/json.h"
#include "data/text_reader.h"
#include "train/report_chart.h"

namespace ferrule {
namespace {

using Points = std::vector<ChartPoint>;

constexpr double kMaxValue = 1e39;  // past every float32, and far from overflowing an axis
constexpr double kMaxStep = 1e15;

constexpr std::string_view kPageStart = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Ferrule training report</title>
<style>
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2028; --faint: #5f6977; --rule: #e2e5ea;
        --train: #2563c9; --eval: #c8560b }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151a; --card: #1b1f26; --ink: #e6e9ee; --faint: #98a2b0; --rule: #2d333d;
          --train: #6ea6ff; --eval: #ffa24d }
}
body { max-width: 1040px; margin: 0 auto; padding: 24px 20px 40px; background: var(--page); color: var(--ink);
       font: 15px/1.45 system-ui, sans-serif; font-variant-numeric: tabular-nums }
h1 { margin: 0 0 16px; font-size: 24px }
h2 { margin: 0 0 8px; font-size: 15px }
h2 span { margin-left: 16px; font-weight: 400 }
section, .figures div, .note { padding: 14px 16px; border: 1px solid var(--rule); border-radius: 10px;
                               background: var(--card) }
.figures, main { display: grid; gap: 14px; margin: 14px 0 }
.figures { grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)) }
main { grid-template-columns: repeat(auto-fit, minmax(min(380px, 100%), 1fr)) }
.wide { grid-column: 1 / -1; overflow-x: auto }
.wide svg { min-width: 640px }
dt, th, small, footer { color: var(--faint); font-size: 13px; font-weight: 400 }
dd { margin: 0; font-size: 24px; font-weight: 600 }
small { display: block }
.note { border-color: var(--eval) }
.train { color: var(--train) }
.eval { color: var(--eval) }
svg { display: block; width: 100% }
text { fill: var(--faint); font-size: 12px }
.grid { stroke: var(--rule) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round }
polygon { fill: currentColor; stroke: currentColor; opacity: .2 }
circle { fill: currentColor; stroke: var(--card); stroke-width: 1.5 }
table { width: 100%; border-collapse: collapse }
th, td { padding: 6px 16px 6px 0; border-top: 1px solid var(--rule); text-align: left; vertical-align: baseline }
th { width: 25% }
td { overflow-wrap: anywhere; white-space: pre-wrap }
</style>
<h1>Training report</h1>
)";

constexpr std::string_view kPageEnd =
    R"(<footer>Charts run over optimizer steps. Where steps outnumber pixels, the line is
their mean and the band their range.</footer>
</html>
)";

struct Metrics {
  Points loss, eval_loss, learning_rate, grad_norm, tokens_per_s, peak_gibibytes;
  double last_step = 0;
  size_t null_losses = 0;
  size_t broken_lines = 0;
};

void add_line(const Json& line, Metrics& metrics) {
  const auto number = [&](const char* key) {
    const auto found = line.find(key);
    return found != line.end() && found->is_number() ? found->get<double>() : std::nan("");
  };
  const double step = number("step");
  if (!(step >= 0 && step <= kMaxStep)) throw InputError("no step");
  metrics.last_step = std::max(metrics.last_step, step);
  if (line.contains("loss") && line["loss"].is_null()) ++metrics.null_losses;

  const auto add = [&](Points& points, double value) {
    if (!(std::abs(value) < kMaxValue)) return;
    // Steps that a resumed run repeats replace those of the broken one.
    while (!points.empty() && points.back().step >= step) points.pop_back();
    points.push_back({step, value});
  };
  add(metrics.loss, number("loss"));
  add(metrics.eval_loss, number("eval_loss"));
  add(metrics.learning_rate, number("learning_rate"));
  add(metrics.grad_norm, number("grad_norm"));
  add(metrics.tokens_per_s, number("tokens_per_s"));
  add(metrics.peak_gibibytes, number("peak_bytes") / 0x1p30);
}

Metrics read_metrics(const std::filesystem::path& path) {
  Metrics metrics;
  const std::string text = std::filesystem::exists(path) ? read_file(path) : "";
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (data::is_blank(line)) continue;
    try {
      add_line(parse_json(line, "metrics"), metrics);
    } catch (const InputError&) {
      ++metrics.broken_lines;
    }
  }
  return metrics;
}

// For the content of an element.
std::string html_text(std::string_view text) {
  std::string html;
  for (const char letter : text) {
    if (letter == '&' || letter == '<' || letter == '>') {
      html += format_text("&#{};", static_cast<int>(letter));
    } else {
      html += letter;
    }
  }
  return html;
}

std::string notes_html(const Metrics& metrics) {
  std::string html;
  const auto note = [&](const std::string& text) { html += format_text("<p class=\"note\">{}</p>\n", text); };
  if (metrics.loss.empty() && metrics.eval_loss.empty()) note("No loss has been logged yet.");
  if (metrics.null_losses > 0) note(format_text("Logged steps without a finite loss: {}.", metrics.null_losses));
  if (metrics.broken_lines > 0) note(format_text("Unreadable lines in the metrics file: {}.", metrics.broken_lines));
  return html;
}

std::string figures_html(const Metrics& metrics) {
  std::string html;
  const auto figure = [&](const char* label, const std::string& value, const std::string& detail) {
    html += format_text("<div><dt>{}</dt><dd>{}<small>{}</small></dd></div>\n", label, value, detail);
  };
  figure("Steps", format_text("{:.0f}", metrics.last_step), "optimizer updates");
  if (const Points& loss = metrics.loss; !loss.empty()) {
    figure("Training loss", short_number(loss.back().value), "from " + short_number(loss.front().value));
  }
  if (const Points& loss = metrics.eval_loss; !loss.empty()) {
    // Step 0 is the model before training, which no checkpoint holds.
    const size_t first = loss.size() > 1 && loss.front().step == 0 ? 1 : 0;
    const ChartPoint best = std::ranges::min(std::span(loss).subspan(first), {}, &ChartPoint::value);
    figure("Evaluation loss", short_number(loss.back().value),
           format_text("best {} at step {:.0f}", short_number(best.value), best.step));
  }
  if (Points speeds = metrics.tokens_per_s; !speeds.empty()) {
    std::ranges::sort(speeds, {}, &ChartPoint::value);
    figure("Tokens per second", short_number(speeds[speeds.size() / 2].value), "median");
  }
  if (const Points& memory = metrics.peak_gibibytes; !memory.empty()) {
    figure("Memory", format_text("{:.2f} GiB", std::ranges::max(memory, {}, &ChartPoint::value).value), "peak");
  }
  return "<dl class=\"figures\">\n" + html + "</dl>\n";
}

std::string charts_html(const Metrics& metrics) {
  std::string html;
  if (!metrics.loss.empty() || !metrics.eval_loss.empty()) {
    const Chart chart{
        "Loss", {{"train", metrics.loss}, {"eval", metrics.eval_loss, true}}, 1000, 320, metrics.last_step, false};
    html += format_text(
        "<section class=\"wide\"><h2>Loss<span class=\"train\">&#9473; training</span>{}</h2>{}</section>\n",
        metrics.eval_loss.empty() ? "" : "<span class=\"eval\">&#9679; evaluation</span>", chart_svg(chart));
  }
  const auto add = [&](const char* title, const Points& points) {
    if (points.empty()) return;
    html += format_text("<section><h2>{}</h2>{}</section>\n", title,
                        chart_svg({title, {{"train", points}}, 480, 210, metrics.last_step}));
  };
  add("Learning rate", metrics.learning_rate);
  add("Gradient norm", metrics.grad_norm);
  add("Tokens per second", metrics.tokens_per_s);
  add("Peak memory (GiB)", metrics.peak_gibibytes);
  return html;
}

std::string facts_html(const std::vector<std::pair<std::string, std::string>>& facts) {
  std::string rows;
  for (const auto& [label, value] : facts) {
    rows += format_text("<tr><th scope=\"row\">{}</th><td>{}</td></tr>\n", html_text(label), html_text(value));
  }
  return facts.empty() ? "" : "<section class=\"wide\"><h2>This run</h2><table>\n" + rows + "</table></section>\n";
}

}  // namespace

void write_report(const std::filesystem::path& metrics_jsonl, const std::filesystem::path& report_html,
                  const std::vector<std::pair<std::string, std::string>>& facts) {
  const Metrics metrics = read_metrics(metrics_jsonl);
  write_file(report_html, format_text("{}{}{}<main>\n{}{}</main>\n{}", kPageStart, notes_html(metrics),
                                      figures_html(metrics), charts_html(metrics), facts_html(facts), kPageEnd));
}

}  // namespace ferrule
