#include "server/apis/response_store.h"

#include <gtest/gtest.h>

namespace ferrule::server {
namespace {

using Items = std::vector<std::string>;

constexpr size_t kItemBytes = 10'000;

std::string text_of(char name) {
  std::string text(kItemBytes, name);
  return text;
}

StoredResponse response(char name, const std::string& previous = {}) {
  return {{name}, previous, {{std::string("msg_") + name, text_of(name)}}};
}

TEST(ResponseStore, GivesAConversationInOrderAndKeepsBranchesApart) {
  ResponseStore store;
  store.add(response('a'));
  store.add(response('b', "a"));
  store.add(response('c', "a"));
  EXPECT_EQ(store.conversation("b"), (Items{text_of('a'), text_of('b')}));
  EXPECT_EQ(store.conversation("c"), (Items{text_of('a'), text_of('c')}));
  EXPECT_EQ(store.item("msg_b"), text_of('b'));
  EXPECT_FALSE(store.conversation("msg_b"));
  EXPECT_FALSE(store.item("b"));
}

TEST(ResponseStore, DropsTheLeastUsedAndNeverGivesHalfAConversation) {
  ResponseStore store(7 * kItemBytes / 2);
  store.add(response('a'));
  store.add(response('b'));
  store.add(response('c', "b"));
  EXPECT_TRUE(store.conversation("a"));
  store.add(response('d'));
  EXPECT_TRUE(store.conversation("a"));
  EXPECT_FALSE(store.item("msg_b"));
  EXPECT_TRUE(store.item("msg_c"));
  EXPECT_FALSE(store.conversation("c"));
}

}  // namespace
}  // namespace ferrule::server
