// The epoll set of the providers that are built on sockets.
#include "net/socket_set.h"

#include "fabric/fixture.h"

namespace farblock::fabric {
namespace {

struct ReadyMember final : net::SocketSet::Member {
  ReadyMember() { event.signal(); }
  void on_ready(std::uint32_t /*events*/) override { ++calls; }

  os::EventFd event = test::must(os::EventFd::create());
  int calls = 0;
};

TEST(SocketSet, calls_exactly_its_present_members_as_they_come_and_go) {
  net::SocketSet sockets(test::must(os::Epoll::create()));
  ReadyMember first;
  ReadyMember second;
  ASSERT_TRUE(sockets.watch(first, first.event.fd(), EPOLLIN));
  sockets.forget(second, second.event.fd());  // It has never been a member.
  EXPECT_TRUE(sockets.dispatch());

  ASSERT_TRUE(sockets.watch(second, second.event.fd(), EPOLLIN));
  sockets.forget(first, first.event.fd());
  sockets.forget(first, first.event.fd());
  EXPECT_TRUE(sockets.dispatch());

  sockets.forget(second, second.event.fd());
  EXPECT_FALSE(sockets.dispatch());
  ASSERT_TRUE(sockets.watch(first, first.event.fd(), EPOLLIN));
  EXPECT_TRUE(sockets.dispatch());
  EXPECT_EQ(first.calls, 2);
  EXPECT_EQ(second.calls, 1);
}

}  // namespace
}  // namespace farblock::fabric
