// Unix sockets: whose file may be replaced, long paths, and descriptors in messages.
#include "os/socket/socket.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "support/testing.h"

namespace farblock::os {
namespace {

using test::failed_with;
using test::must;

class UnixSocket : public ::testing::Test {
 protected:
  test::Scratch scratch_;
  std::string path_ = scratch_.path("a.sock");
};

TEST_F(UnixSocket, its_file_is_private_and_goes_with_the_listener) {
  {
    const auto listener = must(UnixListener::open(path_, SOCK_STREAM));
    EXPECT_EQ(std::filesystem::status(path_).permissions(), std::filesystem::perms{0600});
  }
  EXPECT_FALSE(std::filesystem::exists(path_));
  EXPECT_TRUE(failed_with(connect_unix(path_, SOCK_STREAM), Errc::kRefused, "nothing listens"));
}

TEST_F(UnixSocket, it_gets_the_mode_and_group_that_were_asked_for_whatever_the_umask) {
  const gid_t group = geteuid() == 0 ? 4321 : getegid();
  const mode_t usual = umask(0077);
  const auto listener = UnixListener::open(path_, SOCK_STREAM, {0660, std::to_string(group)});
  umask(usual);
  ASSERT_OK(listener);
  struct stat status {};
  ASSERT_EQ(stat(path_.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & 07777, 0660U);
  EXPECT_EQ(status.st_gid, group);
}

TEST_F(UnixSocket, access_that_cannot_be_given_leaves_no_file) {
  EXPECT_OK(check({0660, "root"}));
  EXPECT_TRUE(failed_with(UnixListener::open(path_, SOCK_STREAM, {0660, "no such group"}),
                          Errc::kNotFound, "no such group"));
  EXPECT_TRUE(failed_with(UnixListener::open(path_, SOCK_STREAM, {04660}), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(UnixListener::open("@a", SOCK_STREAM, {0660}), Errc::kInvalidArgument));
  EXPECT_FALSE(std::filesystem::exists(path_));
}

TEST(Loopback, is_told_from_every_other_address) {
  for (const char* host : {"127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"}) {
    EXPECT_TRUE(must(is_loopback_only(host))) << host;
  }
  for (const char* host :
       {"0.0.0.0", "0", "::", "192.0.2.127", "::ffff:192.0.2.1", "2001:db8::1"}) {
    EXPECT_FALSE(must(is_loopback_only(host))) << host;
  }
}

TEST_F(UnixSocket, a_dead_process_s_file_is_reused) {
  ASSERT_EQ(mknod(path_.c_str(), S_IFSOCK | 0600, 0), 0);
  EXPECT_TRUE(failed_with(connect_unix(path_, SOCK_STREAM), Errc::kRefused));
  const auto listener = must(UnixListener::open(path_, SOCK_STREAM));
  EXPECT_OK(connect_unix(path_, SOCK_STREAM));
}

TEST_F(UnixSocket, a_live_one_is_not_taken_or_disturbed) {
  for (const int type : {SOCK_STREAM, SOCK_SEQPACKET}) {
    const auto listener = must(UnixListener::open(path_, type));
    EXPECT_TRUE(failed_with(UnixListener::open(path_, SOCK_STREAM), Errc::kBusy, "running"));
    EXPECT_FALSE(must(accept_connection(listener.fd())));
    EXPECT_OK(connect_unix(path_, type));
  }
}

TEST_F(UnixSocket, a_file_of_another_kind_is_left_as_it_is) {
  const Fd file(open(path_.c_str(), O_CREAT | O_WRONLY, 0600));
  EXPECT_TRUE(failed_with(UnixListener::open(path_, SOCK_STREAM), Errc::kBusy, "not a socket"));
  EXPECT_TRUE(std::filesystem::is_regular_file(path_));
}

TEST_F(UnixSocket, a_listener_does_not_remove_its_successor_s_file) {
  auto first = std::make_unique<UnixListener>(must(UnixListener::open(path_, SOCK_STREAM)));
  std::filesystem::remove(path_);
  const auto second = must(UnixListener::open(path_, SOCK_STREAM));
  first.reset();
  EXPECT_OK(connect_unix(path_, SOCK_STREAM));
}

TEST_F(UnixSocket, a_path_may_be_longer_than_a_socket_address) {
  const std::string folder = scratch_.path(std::string(200, 'f'));
  std::filesystem::create_directory(folder);
  const auto listener = must(UnixListener::open(folder + "/a.sock", SOCK_STREAM));
  EXPECT_TRUE(std::filesystem::is_socket(folder + "/a.sock"));
  EXPECT_OK(connect_unix(folder + "/a.sock", SOCK_STREAM));
  EXPECT_TRUE(failed_with(UnixListener::open(folder + "/" + std::string(120, 'n'), SOCK_STREAM),
                          Errc::kInvalidArgument, "1 to 80 bytes"));
}

TEST_F(UnixSocket, connecting_to_the_wrong_kind_says_which_kinds_there_are) {
  const auto listener = must(UnixListener::open(path_, SOCK_SEQPACKET));
  EXPECT_TRUE(failed_with(connect_unix(path_, SOCK_STREAM), Errc::kProtocol, "vhost:"));
}

TEST_F(UnixSocket, carries_descriptors_and_reports_the_peer_s_end) {
  const auto listener = must(UnixListener::open(path_, SOCK_STREAM));
  Fd client = must(connect_unix(path_, SOCK_STREAM));
  const Fd server = must(accept_connection(listener.fd()));
  std::array<std::byte, 16> bytes{};
  std::vector<Fd> fds;
  EXPECT_EQ(must(receive_with_fds(server.get(), bytes, fds)), 0);

  const EventFd event = must(EventFd::create());
  EXPECT_EQ(must(send_with_fds(client.get(), bytes_of_text("hello"), std::array{event.fd()})), 5);
  EXPECT_EQ(text_of(std::span(bytes).first(must(receive_with_fds(server.get(), bytes, fds)))),
            "hello");
  ASSERT_EQ(fds.size(), 1);
  event.signal();
  EXPECT_TRUE(wait_readable(fds[0].get(), {}));

  client.reset();
  EXPECT_TRUE(failed_with(receive_with_fds(server.get(), bytes, fds), Errc::kDisconnected));
  EXPECT_TRUE(failed_with(send_with_fds(server.get(), bytes), Errc::kDisconnected));
}

}  // namespace
}  // namespace farblock::os
