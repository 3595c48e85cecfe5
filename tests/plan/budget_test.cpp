#include "plan/budget.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "core/error.h"
#include "support/expect_error.h"

namespace ferrule {
namespace {

TEST(ParseBytes, KnowsBinaryAndDecimalUnits) {
  EXPECT_EQ(parse_bytes("4.5GiB"), size_t{9} << 29);
  EXPECT_EQ(parse_bytes(" 8 gb"), 8'000'000'000);
  EXPECT_EQ(parse_bytes("512M"), size_t{512} << 20);
  EXPECT_EQ(parse_bytes("1000"), 1000);
  for (const char* text : {"", "GiB", "-1GiB", "0", "nan", "inf", "4 GiBs", "1x", "9999999999TiB"}) {
    EXPECT_THROW(parse_bytes(text), InputError) << text;
  }
}

TEST(MemoryLimits, ABareLimitIsTheComputingDevices) {
  EXPECT_EQ(MemoryLimits("1KiB").of("cuda:1", true), 1024);
  EXPECT_EQ(MemoryLimits("1KiB").of("cpu", false), std::nullopt);
  const MemoryLimits named("cuda:0=2KiB, CPU=3KiB");
  EXPECT_EQ(named.of("cuda:0", true), 2048);
  EXPECT_EQ(named.of("cpu", false), 3072);
  EXPECT_EQ(named.of("cuda:1", true), std::nullopt);
  EXPECT_ERROR(MemoryLimits("4,5GiB"), InputError, "decimals with a point");
  EXPECT_ERROR(MemoryLimits("tpu=1GiB"), InputError, "'tpu'");
}

TEST(MemoryLimits, AnyTextGivesAUsableLimitOrAnInputError) {
  EXPECT_TRUE(rc::check([] {
    const auto piece =
        rc::gen::element<std::string>("cpu", "cuda:", "=", ",", "0", "7", ".", "-", "e", "GiB", "k", " ");
    std::string text;
    for (const auto& part : *rc::gen::resize(6, rc::gen::container<std::vector<std::string>>(piece))) text += part;
    try {
      RC_ASSERT(MemoryLimits(text).of("cpu", true).value_or(1) >= size_t{1});
    } catch (const InputError& error) {
      RC_ASSERT(std::string_view(error.what()).find("memory") != std::string_view::npos);
    }
  }));
}

}  // namespace
}  // namespace ferrule
