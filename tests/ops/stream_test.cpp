#include "ops/stream.h"

#include <gmock/gmock.h>

#include "core/log.h"

namespace ferrule {
namespace {

// Runs nothing, and calls every Zero of a narrow tensor slow.
class SlowDevice final : public Device {
 public:
  const DeviceInfo& info() const override { return info_; }
  size_t available_bytes() const override { return 0; }
  size_t used_bytes() const override { return 0; }
  DeviceMemory allocate(size_t /*bytes*/) override { return {}; }
  void upload(const Tensor& /*target*/, const void* /*source*/) override {}
  void download(void* /*target*/, const Tensor& /*source*/) override {}
  size_t scratch_bytes(const Kernel& /*call*/) const override { return 0; }
  void run(std::span<const Kernel> /*calls*/, std::span<std::byte> /*scratch*/) override {}
  void synchronize() override {}

  std::unique_ptr<Graph> capture(std::span<const Kernel> /*calls*/, std::span<std::byte> /*scratch*/) override {
    struct Idle final : Graph {
      void launch() override {}
    };
    return std::make_unique<Idle>();
  }

  std::string slow_path(const Kernel& call) const override {
    const int64_t cols = std::get<kernel::Zero>(call).out.cols;
    return cols < 8 ? format_text("rows of {}", cols) : "";
  }

 private:
  DeviceInfo info_{.name = "test:0", .captures = true};
};

TEST(Stream, NamesEachSlowPathOnce) {
  std::vector<std::string> lines;
  const LogSink old_sink = set_log_sink([&](const std::string& line) { lines.push_back(line); });
  const auto launch = [](Stream& stream, std::initializer_list<int64_t> widths) {
    for (const int64_t cols : widths) stream.launch(kernel::Zero{{.cols = cols}});
  };
  SlowDevice device;
  Workspace counted(device);
  Stream planning(counted, Compile::Auto);
  launch(planning, {1});
  planning.flush();

  Workspace reserved = Workspace::reserve(counted);
  Stream stream(reserved, Compile::Auto);
  launch(stream, {8, 2, 2});
  stream.flush();
  launch(stream, {2, 3});
  stream.flush_as_graph();
  Stream later(reserved, Compile::Off);
  launch(later, {2, 3});
  later.flush();

  set_log_sink(old_sink);
  EXPECT_THAT(lines, ::testing::ElementsAre("Slow path on test:0: rows of 2", "Slow path on test:0: rows of 3"));
}

}  // namespace
}  // namespace ferrule
