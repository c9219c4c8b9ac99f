// How long a reader's snapshot lasts.
#include "export/session_views.h"
#include "scripted_target.h"

namespace farblock::exports {
namespace {

class ReadersViews : public ::testing::Test {
 protected:
  // Such a volume is its own snapshot, which needs no thread.
  ReadersViews() { target.volume->facts.read_only = true; }

  std::uint64_t attach(const std::string& name = "reader", std::uint64_t instance = 1) {
    return target.attach(AttachRequest{.initiator = name, .instance = instance, .snapshot = true});
  }
  std::uint64_t moment_of(std::uint64_t client) {
    return std::get<Attached>(test::must(target.replies.at(client))).moment.value_or(Moment{}).id;
  }
  void run_tasks() {
    target.holds_tasks = false;
    target.settle();
  }

  ScriptedTarget target;
};

TEST_F(ReadersViews, one_is_kept_for_a_while_for_the_instance_that_lost_it) {
  const auto first = attach();
  target.cut(first);
  target.wait(SessionViews::kKeptFor / 2);
  const auto second = attach();
  EXPECT_EQ(moment_of(second), moment_of(first));
  target.cut(second);
  const auto other_instance = attach("reader", 2);
  EXPECT_NE(moment_of(other_instance), moment_of(first));
  target.cut(other_instance);
  EXPECT_FALSE(target.sessions().idle());
  target.wait(SessionViews::kKeptFor);
  EXPECT_TRUE(target.sessions().idle());
  EXPECT_NE(moment_of(attach("reader", 2)), moment_of(other_instance));
}

TEST_F(ReadersViews, an_eviction_or_a_stop_ends_one_at_once) {
  target.sessions().evict({0, attach()}, "its key is gone");
  target.settle();
  EXPECT_TRUE(target.sessions().idle());
  target.cut(attach());
  attach("another");
  target.sessions().stop();
  target.settle();
  EXPECT_TRUE(target.sessions().idle());
}

TEST_F(ReadersViews, a_detach_is_answered_when_it_is_closed) {
  const auto client = attach();
  target.holds_tasks = true;
  target.ask(client, DetachRequest{});
  EXPECT_FALSE(target.replies.contains(client));
  run_tasks();
  EXPECT_OK(target.replies.at(client));
  EXPECT_TRUE(target.sessions().idle());
}

TEST_F(ReadersViews, one_whose_client_leaves_while_it_opens_is_closed) {
  target.holds_tasks = true;
  target.cut(attach());
  EXPECT_FALSE(target.sessions().idle());
  run_tasks();
  EXPECT_TRUE(target.sessions().idle());
}

TEST_F(ReadersViews, those_of_lost_clients_count_towards_a_volumes_limit) {
  for (int i = 0; i < 32; ++i) target.cut(attach(std::to_string(i)));
  EXPECT_TRUE(test::failed_with(target.replies.at(attach()), Errc::kNoResources, "32 readers"));
  EXPECT_OK(target.replies.at(attach("7")));
  target.wait(SessionViews::kKeptFor);
  EXPECT_OK(target.replies.at(attach()));
}

}  // namespace
}  // namespace farblock::exports
