#include "train/report_chart.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.h"
#include "core/tensor.h"

namespace ferrule {
namespace {

constexpr double kLeftMargin = 54;
constexpr double kRightMargin = 20;
constexpr double kTopMargin = 10;
constexpr double kBottomMargin = 26;
constexpr double kPixelsPerVertex = 3;
constexpr size_t kMaxMarks = 60;

struct Axis {
  double low = 0;
  double high = 1;
  double low_pixel = 0;
  double high_pixel = 1;
  double spacing = 1;  // of its ticks

  double pixel(double value) const { return low_pixel + (value - low) / (high - low) * (high_pixel - low_pixel); }

  std::vector<double> ticks() const {
    std::vector<double> values;
    const auto last = static_cast<int64_t>(std::floor(high / spacing + 1e-6));
    for (auto tick = static_cast<int64_t>(std::ceil(low / spacing - 1e-6)); tick <= last; ++tick) {
      values.push_back(static_cast<double>(tick) * spacing);
    }
    return values;
  }
};

// 1, 2 or 5 times a power of ten.
double round_spacing(double at_least) {
  const double power = std::pow(10.0, std::floor(std::log10(at_least)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= at_least) return factor * power;
  }
  return 10 * power;
}

Axis step_axis(const Chart& chart) {
  const double high = std::max(chart.last_step, 1.0);
  const double spacing = std::max(1.0, round_spacing(high / (chart.width / 60)));
  return {0, high, kLeftMargin, chart.width - kRightMargin, spacing};
}

Axis value_axis(const Chart& chart) {
  double low = chart.from_zero ? 0 : std::numeric_limits<double>::infinity();
  double high = chart.from_zero ? 0 : -low;
  for (const ChartSeries& series : chart.series) {
    for (const ChartPoint& point : series.points) {
      low = std::min(low, point.value);
      high = std::max(high, point.value);
    }
  }
  // A flat series still needs a range, and ticks that differ within four digits.
  high = std::max(high, low + std::abs(low) / 100);
  if (!(high - low > 1e-30)) {
    low = 0;
    high = 1;
  }
  const double spacing = round_spacing((high - low) / 6);
  return {std::floor(low / spacing) * spacing, std::ceil(high / spacing) * spacing, chart.height - kBottomMargin,
          kTopMargin, spacing};
}

std::string grid_svg(const Axis& steps, const Axis& values) {
  std::string svg;
  for (const double tick : values.ticks()) {
    svg += format_text(R"(<path class="grid" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{}</text>)",
                       steps.low_pixel, values.pixel(tick), steps.high_pixel, steps.low_pixel - 8,
                       values.pixel(tick) + 4, short_number(tick));
  }
  for (const double tick : steps.ticks()) {
    svg += format_text(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.0f}</text>)", steps.pixel(tick),
                       values.low_pixel + 19, tick);
  }
  return svg;
}

std::string series_svg(const ChartSeries& series, const Axis& steps, const Axis& values) {
  if (series.points.empty()) return "";
  const auto vertex = [&](double step, double value) {
    return format_text("{:.1f},{:.1f} ", steps.pixel(step), values.pixel(value));
  };
  const auto max_vertices = static_cast<size_t>((steps.high_pixel - steps.low_pixel) / kPixelsPerVertex);
  const size_t run_length = ceil_div(series.points.size(), max_vertices);
  std::string means;
  std::string band;  // rightwards along the highs, then back along the lows
  std::string lows;
  for (size_t first = 0; first < series.points.size(); first += run_length) {
    const auto run = series.points.subspan(first, std::min(run_length, series.points.size() - first));
    const auto [lowest, highest] = std::ranges::minmax(run, {}, &ChartPoint::value);
    const double step = (run.front().step + run.back().step) / 2;
    double sum = 0;
    for (const ChartPoint& point : run) sum += point.value;
    means += vertex(step, sum / static_cast<double>(run.size()));
    band += vertex(step, highest.value);
    lows.insert(0, vertex(step, lowest.value));
  }

  std::string svg = format_text(R"(<g class="{}">)", series.style);
  if (run_length > 1) svg += format_text(R"(<polygon points="{}{}"/>)", band, lows);
  svg += format_text(R"(<polyline points="{}"/>)", means);
  if (series.points.size() <= (series.marked ? kMaxMarks : 1)) {
    for (const ChartPoint& point : series.points) {
      svg += format_text(R"(<circle cx="{:.1f}" cy="{:.1f}" r="4"><title>step {:.0f}: {}</title></circle>)",
                         steps.pixel(point.step), values.pixel(point.value), point.step, short_number(point.value));
    }
  }
  return svg + "</g>";
}

}  // namespace

std::string chart_svg(const Chart& chart) {
  const Axis steps = step_axis(chart);
  const Axis values = value_axis(chart);
  std::string svg =
      format_text(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">)", chart.width, chart.height, chart.label);
  svg += grid_svg(steps, values);
  for (const ChartSeries& series : chart.series) svg += series_svg(series, steps, values);
  return svg + "</svg>";
}

std::string short_number(double value) {
  const double size = std::abs(value);
  if (size >= 1e4 && size < 1e6) return format_text("{:.4g}k", value / 1e3);
  if (size == 0 || (size >= 1e-3 && size < 1e4)) return format_text("{:.4g}", value);
  const std::string text = format_text("{:.2e}", value);
  const size_t split = text.find('e');
  return format_text("{:g}e{}", std::stod(text.substr(0, split)), std::stoi(text.substr(split + 1)));
}

}  // namespace ferrule
