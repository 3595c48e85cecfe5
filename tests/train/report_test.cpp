#include "train/report.h"

#include <gmock/gmock.h>

#include "core/error.h"
#include "core/files.h"
#include "support/scratch_folder.h"
#include "train/report_chart.h"

namespace ferrule {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

std::string report_of(const std::string& metrics, const std::vector<std::pair<std::string, std::string>>& facts = {}) {
  const testing::ScratchFolder folder;
  if (!metrics.empty()) write_file(folder / "metrics.jsonl", metrics);
  write_report(folder / "metrics.jsonl", folder / "report.html", facts);
  return read_file(folder / "report.html");
}

std::string step_line(int step, double loss) {
  return format_text(
             R"({{"step":{},"loss":{},"grad_norm":1.5,"learning_rate":1e-4,"tokens_per_s":77600,"peak_bytes":3221225472}})",
             step, loss) +
         "\n";
}

TEST(Report, ShowsEveryMetricWithoutScriptsOrLinks) {
  const std::string page = report_of(step_line(1, 2.5) + "{\"step\":1,\"eval_loss\":2.25}\n" + step_line(2, 1.25) +
                                     "{\"step\":2,\"eval_loss\":2.75}\n");
  for (const char* chart : {"Loss", "Learning rate", "Gradient norm", "Tokens per second", "Peak memory (GiB)"}) {
    EXPECT_THAT(page, HasSubstr(format_text("aria-label=\"{}\"", chart)));
  }
  for (const char* figure :
       {">1.25<small>from 2.5<", ">2.75<small>best 2.25 at step 1<", ">77.6k<", ">3.00 GiB<", ">1e-4<"}) {
    EXPECT_THAT(page, HasSubstr(figure));
  }
  for (const char* outside : {"<script", "http", "src=", "href=", "url("}) EXPECT_THAT(page, Not(HasSubstr(outside)));
}

TEST(Report, PointsLandWhereTheAxesSay) {
  const std::vector<ChartPoint> points = {{0, 0}, {5, 6}, {10, 3}};
  const std::string svg = chart_svg({"", {{"train", points}}, 474, 236, 10});
  EXPECT_THAT(svg, HasSubstr(R"(points="54.0,210.0 254.0,10.0 454.0,110.0 ")"));
  EXPECT_THAT(svg, HasSubstr(R"(d="M54 110.0H454"/><text x="46" y="114.0" text-anchor="end">3<)"));
  EXPECT_THAT(svg, HasSubstr(R"(<text x="454.0" y="229" text-anchor="middle">10<)"));
}

TEST(Report, ALongSeriesIsThinnedButKeepsItsSpike) {
  std::vector<ChartPoint> points;
  for (int step = 1; step <= 100'000; ++step) points.push_back({static_cast<double>(step), step == 54'321 ? 6.0 : 1.0});
  const std::string svg = chart_svg({"", {{"train", points}}, 474, 236, 100'000});
  EXPECT_LT(svg.size(), 10'000);
  EXPECT_THAT(svg, HasSubstr(",10.0 "));
}

TEST(Report, UsersTextStaysText) {
  const std::string page = report_of(step_line(1, 1), {{"<b>", "</td><script>a&amp;{}</script>"}});
  EXPECT_THAT(page, HasSubstr("&#60;b&#62;</th><td>&#60;/td&#62;&#60;script&#62;a&#38;amp;{}&#60;/script&#62;</td>"));
}

TEST(Report, SaysWhatIsMissingOrBroken) {
  EXPECT_THAT(report_of(""), HasSubstr("No loss has been logged yet"));
  const std::string page =
      report_of("\xEF\xBB\xBF" + step_line(1, 2) + "\r\n{\"step\":2,\"loss\":null}\r\n[]\n{\"step\":3,\"lo");
  EXPECT_THAT(page, HasSubstr("without a finite loss: 1."));
  EXPECT_THAT(page, HasSubstr("Unreadable lines in the metrics file: 2."));
  EXPECT_THAT(page, HasSubstr(">2<small>from 2<"));
}

TEST(Report, RepeatedStepsReplaceEarlierOnes) {
  EXPECT_EQ(report_of(step_line(1, 3) + step_line(2, 9) + step_line(3, 9) + step_line(2, 2) + step_line(3, 1)),
            report_of(step_line(1, 3) + step_line(2, 2) + step_line(3, 1)));
}

TEST(Report, ExtremeValuesStillGiveCoordinates) {
  const std::vector<double> values = {0, 5e-324, 1e-20, 1, -1, 3e38, -3e38, 1e308};
  for (const double first : values) {
    for (const double second : values) {
      const std::string page = report_of(step_line(0, first) + step_line(1, second));
      EXPECT_THAT(page, Not(::testing::ContainsRegex("[^a-z](nan|inf)"))) << first << " " << second;
    }
  }
}

}  // namespace
}  // namespace ferrule
