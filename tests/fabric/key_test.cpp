// Key files and key rings.
#include <linux/posix_acl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <fstream>

#include "fabric/auth/psk_authenticator.h"
#include "fabric/fixture.h"

namespace farblock::fabric {
namespace {

using test::failed_with;
using test::must;

class KeyFile : public ::testing::Test {
 protected:
  Result<Key> load(const std::string& text, mode_t mode = 0600) const {
    const std::string other = scratch.path("other");
    unlink(other.c_str());
    std::ofstream(other) << text;
    chmod(other.c_str(), mode);
    return Key::load(other);
  }

  [[nodiscard]] std::string digits() const {
    std::string text;
    std::ifstream(path) >> text;
    return text;
  }

  const test::Scratch scratch;
  const std::string path = scratch.path("a.key");
  const Key key = must(Key::generate(path));
};

TEST_F(KeyFile, is_private_new_and_never_overwritten) {
  struct stat status {};
  ASSERT_EQ(stat(path.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & 07777, 0600U);
  EXPECT_TRUE(failed_with(Key::generate(path), Errc::kBusy, "never overwritten"));
  EXPECT_TRUE(must(Key::load(path)) == key);
  EXPECT_FALSE(must(Key::generate(scratch.path("b.key"))) == key);
  ASSERT_EQ(symlink(scratch.path("elsewhere").c_str(), scratch.path("link").c_str()), 0);
  EXPECT_TRUE(failed_with(Key::generate(scratch.path("link")), Errc::kBusy));
}

TEST_F(KeyFile, survives_editors) {
  std::string upper = digits();
  std::string wide = "\xff\xfe";
  for (char& letter : upper) letter = static_cast<char>(std::toupper(letter));
  for (const char letter : digits() + "\r\n") wide += {letter, '\0'};
  for (const std::string& text : {digits(), digits() + "\r\n", "\xef\xbb\xbf" + digits() + "\r\n",
                                  " " + digits() + "\n\n", upper, wide}) {
    EXPECT_TRUE(must(load(text)) == key);
  }
}

TEST_F(KeyFile, that_holds_no_key_is_refused_and_not_quoted) {
  for (const std::string& text :
       {std::string(), std::string("\xff\xfe"), digits().substr(1), digits() + "0",
        digits().substr(1) + "g", digits() + "\n" + digits(),
        digits() + std::string(5000, ' ') + "x"}) {
    const Result<Key> loaded = load(text);
    ASSERT_TRUE(failed_with(loaded, Errc::kInvalidArgument, "farblock keygen"));
    EXPECT_EQ(loaded.error().message.find(digits().substr(8, 16)), std::string::npos);
  }
  EXPECT_TRUE(failed_with(Key::load(scratch.path("none")), Errc::kNotFound, "farblock keygen"));
  EXPECT_TRUE(failed_with(Key::load(scratch.path()), Errc::kInvalidArgument, "not a file"));
  EXPECT_EQ(Key::load(digits()).error().message.find(digits()), std::string::npos);
  ASSERT_EQ(mkfifo(scratch.path("pipe").c_str(), 0600), 0);
  EXPECT_TRUE(failed_with(Key::load(scratch.path("pipe")), Errc::kInvalidArgument));
}

TEST_F(KeyFile, that_is_open_to_others_is_refused_with_the_remedy) {
  for (const mode_t mode : {0640U, 0604U, 0620U, 0602U}) {
    EXPECT_TRUE(failed_with(load(digits(), mode), Errc::kAccessDenied, "chmod 600")) << mode;
  }
  EXPECT_OK(load(digits(), 0400));
}

TEST_F(KeyFile, may_have_an_access_list_for_its_reader_alone_as_systemd_gives) {
  const auto share_with = [&](std::uint32_t user) {
    const auto entry = [](std::uint32_t tag, std::uint32_t rights) { return tag | rights << 16; };
    const std::array<Le32, 11> list{2,    entry(ACL_USER_OBJ, 4),  ~0U, entry(ACL_USER, 4),
                                    user, entry(ACL_GROUP_OBJ, 0), ~0U, entry(ACL_MASK, 4),
                                    ~0U,  entry(ACL_OTHER, 0),     ~0U};
    return setxattr(path.c_str(), "system.posix_acl_access", list.data(), sizeof(list), 0) == 0;
  };
  if (!share_with(geteuid())) GTEST_SKIP() << "this filesystem has no access lists";
  EXPECT_OK(Key::load(path));
  ASSERT_TRUE(share_with(geteuid() + 1));
  EXPECT_TRUE(failed_with(Key::load(path), Errc::kAccessDenied));
}

TEST(KeyRings, a_refused_set_changes_nothing) {
  KeyRing ring;
  const KeyRing copy = ring;
  const Key key = key_number(1);
  ASSERT_OK(ring.replace({{"a", key}}));
  EXPECT_TRUE(failed_with(ring.replace({{"b", key}, {"c", key}}), Errc::kInvalidArgument, "same"));
  EXPECT_TRUE(failed_with(ring.replace({{"", key}}), Errc::kInvalidArgument, "name"));
  EXPECT_TRUE(failed_with(ring.replace(std::vector(kMaxKeys + 1, NamedKey{"b", key})),
                          Errc::kInvalidArgument, "too many"));
  EXPECT_EQ(copy.name_of(key), "a");
  EXPECT_EQ(copy.name_of(key_number(2)), std::nullopt);
}

// Whether both ends pass, when one bit of one message is flipped on its way.
bool passes(std::string_view clients_scheme, int spoiled_message = -1, std::size_t bit = 0) {
  KeyRing ring;
  must(ring.replace({{"a", key_number(1)}}));
  std::array authenticators{PskAuthenticator("rdma", ring),
                            PskAuthenticator(clients_scheme, key_number(1))};
  std::optional<ProofMessage> message = authenticators[1].challenge();
  for (int turn = 0; message; ++turn) {
    if (turn == spoiled_message) reinterpret_cast<char*>(&*message)[bit / 8] ^= 1 << bit % 8;
    message = PskAuthenticator::on_message(&authenticators[turn % 2], bytes_of(*message)).answer;
  }
  return authenticators[0].authenticated() && authenticators[1].authenticated();
}

TEST(Proofs, cover_the_provider_and_every_bit_of_both_challenges) {
  EXPECT_TRUE(passes("rdma"));
  EXPECT_FALSE(passes("shm"));
  for (int message = 0; message < 4; ++message) {
    const std::size_t first_bit = message < 2 ? 0 : 8 * offsetof(ProofMessage, digest);
    for (std::size_t bit = first_bit; bit < 8 * sizeof(ProofMessage); ++bit) {
      EXPECT_FALSE(passes("rdma", message, bit)) << message << " " << bit;
    }
  }
}

}  // namespace
}  // namespace farblock::fabric
