#pragma once

#include <gmock/gmock.h>

// The statement throws `type`, with `text` in its message.
#define EXPECT_ERROR(statement, type, text) \
  EXPECT_THAT([&] { statement; }, ::testing::ThrowsMessage<type>(::testing::HasSubstr(text)))
