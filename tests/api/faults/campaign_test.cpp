// Fails each of a job's reservations, writes and device calls in turn. `./run sanitize faults` also looks for leaks.
#include <iostream>
#include <sstream>

#include "api/faults/injection.h"
#include "api/tiny_job.h"
#include "checkpoint/safetensors.h"

namespace ferrule::testing {
namespace {

namespace fs = std::filesystem;

class Faults : public TinyJob, public ::testing::WithParamInterface<Fault> {
 protected:
  // After each fault, `next` must work as if there had been none. Returns how many there were.
  static int64_t campaign(const std::function<void()>& job, const std::function<void()>& next) {
    for (int64_t number = 1; !HasFailure(); ++number) {
      SCOPED_TRACE(format_text("fault {}", number));
      if (!ends_well(job, number)) {
        std::cout << number - 1 << " faults\n";
        return number - 1;
      }
      next();
    }
    return 0;
  }

  // False if the job has fewer such calls.
  static bool ends_well(const std::function<void()>& job, int64_t number) {
    const Injection injection(GetParam(), number);
    try {
      job();
    } catch (const v1::Error& error) {
      EXPECT_TRUE(Injection::happened()) << error.what();
      EXPECT_EQ(dynamic_cast<const v1::MemoryError*>(&error) != nullptr, GetParam() == Fault::Reservation)
          << error.what();
      EXPECT_EQ(dynamic_cast<const v1::InputError*>(&error), nullptr) << error.what();
    }
    return Injection::happened();
  }

  static void expect_whole_files(const fs::path& run) {
    if (!fs::exists(run)) return;
    for (const fs::path& file : fs::recursive_directory_iterator(run)) {
      EXPECT_NE(file.extension(), ".partial");
      if (file.extension() == ".json") read_json_file(file);
      if (file.extension() == ".safetensors") TensorFiles::open_file(file);
    }
  }
};

TEST_P(Faults, InALoad) {
  v1::train(training("run"));
  on_cpu.lora = folder / "run";
  const auto answer = [&] { return v1::Model(model, on_cpu).generate("ab", greedy).log_probs; };
  const std::vector<float> expected = answer();
  const auto job = [&] { EXPECT_EQ(answer(), expected); };
  EXPECT_EQ(campaign(job, job) > 0, GetParam() != Fault::FileWrite);
}

TEST_P(Faults, InARequest) {
  v1::Model loaded(model, on_cpu);
  const std::vector<int32_t> expected = loaded.generate("ab", greedy).token_ids;
  const auto job = [&] { EXPECT_EQ(loaded.generate("ab", greedy).token_ids, expected); };
  // All that a request needs was reserved with the model.
  EXPECT_EQ(campaign(job, job) > 0, GetParam() == Fault::DeviceCall);
}

TEST_P(Faults, InATrainingRun) {
  v1::train(training("unbroken"));
  const auto resume = [&] {
    expect_whole_files(folder / "run");
    v1::train(training("run"));
    EXPECT_EQ(adapter("run"), adapter("unbroken"));
    std::istringstream metrics(read_file(folder / "run/metrics.jsonl"));
    std::vector<int64_t> steps;
    for (std::string line; std::getline(metrics, line);) steps.push_back(Json::parse(line)["step"]);
    EXPECT_EQ(steps, (std::vector<int64_t>{2, 4, 4}));
    fs::remove_all(folder / "run");
  };
  EXPECT_GT(campaign([&] { v1::train(training("run")); }, resume), 3);
}

std::string name_of_fault(const ::testing::TestParamInfo<Fault>& own) {
  return std::array{"Reservation", "FileWrite", "DeviceCall"}.at(own.index);
}

INSTANTIATE_TEST_SUITE_P(, Faults, ::testing::Values(Fault::Reservation, Fault::FileWrite, Fault::DeviceCall),
                         name_of_fault);

}  // namespace
}  // namespace ferrule::testing
