#pragma once

#include <span>
#include <string>
#include <vector>

// Line charts for the report, as inline SVG. The page's style sheet colours them.
namespace ferrule {

struct ChartPoint {
  double step = 0;
  double value = 0;
};

struct ChartSeries {
  std::string style;                   // a CSS class
  std::span<const ChartPoint> points;  // by step, and finite
  bool marked = false;                 // with a dot on each point, while they are few
};

struct Chart {
  std::string label;  // markup that says what the picture shows
  std::vector<ChartSeries> series;
  double width = 0;
  double height = 0;
  double last_step = 0;
  bool from_zero = true;
};

// A long series is drawn as the means of runs of points, over a band of their extremes, so that no spike is lost.
std::string chart_svg(const Chart& chart);

// At most four digits: "0.0125", "1e-4", "77.6k".
std::string short_number(double value);

}  // namespace ferrule
