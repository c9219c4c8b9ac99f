// A payload whose page goes missing while it is sent, as when a guest's memory file shrinks.
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>

#include "fabric/fixture.h"
#include "os/bytes.h"
#include "os/memory/mapping.h"

namespace farblock::fabric {
namespace {

// shm shows a frame to the peer as it copies it, so it cannot take one back.
std::vector<std::string> addresses_that_send_at_submit() {
  std::vector<std::string> addresses = listen_addresses();
  std::erase_if(addresses, [](const std::string& text) { return text.starts_with("shm"); });
  return addresses;
}

/// A page of memory whose first access empties a file. Only one may exist at a time.
class TruncatingPage {
 public:
  explicit TruncatingPage(int fd) : page_(test::must(os::Mapping::anonymous(1))) {
    armed = {fd, page_.data()};
    struct sigaction action {};
    action.sa_handler = [](int /*signal*/) {
      if (ftruncate(armed.fd, 0) != 0 || mprotect(armed.page, 1, PROT_READ) != 0) _exit(1);
    };
    EXPECT_EQ(sigaction(SIGSEGV, &action, &previous_), 0);
    EXPECT_EQ(mprotect(page_.data(), 1, PROT_NONE), 0);
  }
  TruncatingPage(const TruncatingPage&) = delete;
  ~TruncatingPage() { sigaction(SIGSEGV, &previous_, nullptr); }

  [[nodiscard]] Slice slice() const { return {page_.data(), 1}; }

 private:
  struct Armed {
    int fd;
    std::byte* page;
  };
  static inline Armed armed{};

  os::Mapping page_;
  struct sigaction previous_ {};
};

class MissingPage : public FabricTest {};
FABRIC_SUITE_ON(MissingPage, addresses_that_send_at_submit());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(MissingPage);

TEST_P(MissingPage, zeros_are_not_sent_for_a_page_that_goes_between_its_check_and_its_copy) {
  constexpr std::size_t kSizeBytes = 512;
  ASSERT_OK(os::install_bus_guard());
  const os::Fd file(memfd_create("shrinking", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(file.get(), kSizeBytes), 0);
  const os::Mapping memory =
      test::must(os::Mapping::of_peer(file.get(), 0, kSizeBytes, os::Protection::kReadWrite));
  const Region region = test::must(client_node->domain.register_memory(memory.bytes(), {}));
  connect();
  {
    // The slices are checked in order, so the first has passed when the second takes it away.
    const TruncatingPage second(file.get());
    const std::array payload = {region.slice(), second.slice()};
    ASSERT_OK(client->send_active(bytes_of_text("write"), payload, {.silent = true}));
  }
  EXPECT_TRUE(memory.damaged());
  EXPECT_TRUE(fails_with(client, Errc::kIo, "has shrunk"));
  EXPECT_TRUE(run_until([&] { return server.error.has_value(); }));
  EXPECT_TRUE(server.messages.empty());
}

}  // namespace
}  // namespace farblock::fabric
