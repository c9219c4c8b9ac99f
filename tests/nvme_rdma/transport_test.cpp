// The parts of NVMe/RDMA that need no device: its parsers, and its sender on a simulated channel.
#include <algorithm>
#include <deque>
#include <random>

#include "protocol/nvme/rdma_capsule.h"
#include "protocol/nvme/rdma_connect.h"
#include "support/testing.h"
#include "target/nvmf/rdma/sender.h"

namespace farblock::target::nvmf::rdma {
namespace {

using nvme::Sgl;
using nvme::rdma::RejectStatus;
using Buffer = std::vector<std::byte>;

Sgl keyed(std::uint64_t address, std::uint64_t length_bytes, std::uint64_t type = Sgl::kKeyed) {
  return {address, type << 56 | std::uint64_t{0xabcd} << 24 | length_bytes};
}

TEST(RdmaConnect, private_data_is_taken_up_to_the_limits_and_rejected_past_them) {
  const auto parse = [](nvme::rdma::RequestData data, std::size_t size_bytes = 32) {
    return nvme::rdma::parse_connect_request(bytes_of(data).first(size_bytes), 1);
  };
  EXPECT_EQ(parse({0, 128, 127, 127}).value().entries, 128U);
  EXPECT_EQ(parse({0, 7, 2, 1}).value().queue_id, 7);
  EXPECT_EQ(parse({0, 0, 32, 31}, 31).error().status, RejectStatus::kInvalidLength);
  EXPECT_EQ(parse({0, 0, 32, 0}).error().status, RejectStatus::kInvalidQueueSize);
  EXPECT_EQ(parse({0, 0, 0xffff, 0xffff}).error().status, RejectStatus::kInvalidQueueSize);
  EXPECT_EQ(parse({0, 0, 30, 31}).error().status, RejectStatus::kInvalidHostReceives);
}

TEST(RdmaCapsule, a_descriptor_selects_only_bytes_that_have_arrived) {
  Buffer message(sizeof(nvme::Command) + 100);
  const auto parse = [&](std::uint8_t opcode, Sgl sgl) {
    const nvme::Command command{.opcode = opcode, .sgl = sgl};
    std::memcpy(message.data(), &command, sizeof command);
    return nvme::rdma::parse_capsule(message).value_or(nvme::rdma::Capsule{});
  };
  const auto inside = [](std::uint64_t offset, std::uint64_t length_bytes) {
    return Sgl{offset, std::uint64_t{Sgl::kInCapsule} << 56 | length_bytes};
  };
  const nvme::rdma::Capsule last = parse(nvme_cmd_write, inside(60, 40));
  EXPECT_EQ(last.data.data(), &message[message.size() - 40]);
  EXPECT_EQ(last.data.size(), 40U);
  EXPECT_FALSE(last.needs_fetch());
  EXPECT_EQ(parse(nvme_cmd_write, inside(61, 40)).status, nvme::error(NVME_SC_SGL_INVALID_DATA));
  EXPECT_EQ(parse(nvme_cmd_write, inside(101, 1)).status, nvme::error(NVME_SC_SGL_INVALID_OFFSET));
  EXPECT_TRUE(parse(nvme_cmd_write, keyed(0, 512)).needs_fetch());
  EXPECT_EQ(parse(nvme_cmd_read, keyed(0, nvme::kMaxTransferBytes + 512)).status,
            nvme::error(NVME_SC_INVALID_FIELD));
  EXPECT_EQ(parse(nvme_cmd_flush, inside(999, 999)).status, nvme::Status::kSuccess);
  EXPECT_FALSE(nvme::rdma::parse_capsule(Bytes(message).first(63)));
}

/// A device that works as late as it may, and frees a slot only with a completion.
class SimulatedChannel final : public api::Channel {
 public:
  Result<api::Accepted> accept(const api::AcceptOptions& options) override {
    depth_ = options.sends;
    buffer_.resize(options.buffer_bytes);
    return api::Accepted{.sends = depth_, .buffer = buffer_};
  }
  void post(std::span<const api::Work> chain, std::uint32_t first_number) override {
    EXPECT_EQ(first_number, finished_ + posted_.size());
    posted_.insert(posted_.end(), chain.begin(), chain.end());
    EXPECT_LE(posted_.size(), depth_) << "the send queue has overflowed";
  }
  void reject(Bytes /*private_data*/) override {}
  void close(bool /*let_finish*/) override {}
  [[nodiscard]] Error failure() const override { return {}; }
  [[nodiscard]] std::string describe() const override { return {}; }

  /// Executes all up to the first signalled request, and returns its number.
  std::optional<std::uint32_t> complete_one() {
    if (std::ranges::none_of(posted_, &api::Work::signalled)) return std::nullopt;
    for (bool signalled = false; !signalled; posted_.pop_front(), ++finished_) {
      signalled = posted_.front().signalled;
      execute(posted_.front());
    }
    return finished_ - 1;
  }

  Buffer host_memory;
  std::function<void(const nvme::Completion&)> on_response = [](const nvme::Completion&) {};

 private:
  void execute(const api::Work& work) {
    Bytes local(work.local, work.size_bytes);
    if (work.kind == api::Work::Kind::kWrite) {
      std::ranges::copy(local, host_memory.begin() + work.remote_address);
    } else if (work.kind == api::Work::Kind::kRead) {
      std::memcpy(const_cast<std::byte*>(work.local), &host_memory[work.remote_address],
                  local.size());
    } else {
      on_response(take<nvme::Completion>(local).value_or(nvme::Completion{}));
    }
  }

  std::uint32_t depth_ = 0;
  std::uint32_t finished_ = 0;
  Buffer buffer_;
  std::deque<api::Work> posted_;
};

struct RdmaSender : ::testing::Test {
  bool complete_one(const auto& on_done) {
    const std::optional<std::uint32_t> number = channel.complete_one();
    if (number) sender.complete(*number, on_done);
    return number.has_value();
  }

  SimulatedChannel channel;
  Sender sender{channel, test::must(channel.accept(Sender::options_for(2, false)))};
};

TEST_F(RdmaSender, any_mix_of_transfers_fits_the_queue_and_has_its_data_in_place_when_it_ends) {
  constexpr std::size_t kCommands = 1000;
  constexpr std::size_t kPlaceBytes = 20000;  // More than the ring holds.
  std::mt19937 random(1);
  Buffer ours(kCommands * kPlaceBytes, std::byte{1});
  channel.host_memory.assign(ours.size(), std::byte{2});
  std::vector<std::span<std::byte>> places;
  const auto check = [&](std::size_t id) {
    const std::byte* const theirs = &channel.host_memory[id * kPlaceBytes];
    EXPECT_EQ(std::memcmp(places[id].data(), theirs, places[id].size()), 0) << "command " << id;
  };
  std::vector<unsigned> ended(kCommands);
  const auto on_done = [&](Token token) {
    check(token.value);
    ++ended[token.value];
  };
  channel.on_response = [&](const nvme::Completion& completion) {
    on_done({completion.command_id});
  };

  for (std::uint16_t id = 0; id < kCommands; ++id) {
    const std::span<std::byte> local =
        places.emplace_back(&ours[id * kPlaceBytes], 1 + random() % kPlaceBytes);
    for (std::size_t at = 0; at < local.size(); at += 97) {
      local[at] = std::byte(random());
      channel.host_memory[id * kPlaceBytes + at] = std::byte(random());
    }
    const Sgl sgl = keyed(id * kPlaceBytes, local.size());
    const nvme::Completion completion{.command_id = id};
    const Token token{id, Token::Kind::kRequest};
    const unsigned choice = random() % 16;
    while (choice > 1 && !sender.has_room()) {
      sender.submit();
      ASSERT_TRUE(complete_one(on_done)) << "a full queue has no completion on its way";
    }
    if (choice == 0) {
      sender.copy({.is_read = true, .local = local, .sgl = sgl, .token = token});
    } else if (choice == 1) {
      sender.copy({.local = local, .sgl = sgl, .completion = completion});
    } else if (choice < 5) {
      sender.read(local, 0, sgl, token);
    } else {
      sender.write(local, 0, sgl);
      sender.respond(completion, sgl, {});
    }
    if (random() % 4 == 0) sender.submit();
    if (random() % 4 == 0) complete_one(on_done);
  }
  while (!sender.confirm_all()) ASSERT_TRUE(complete_one(on_done));
  EXPECT_EQ(ended, std::vector<unsigned>(kCommands, 1));
}

TEST_F(RdmaSender, a_response_asks_for_a_completion_only_if_something_waits_for_it) {
  sender.respond({}, {}, {});
  sender.submit();
  EXPECT_EQ(sender.counts().signalled, 0U);
  EXPECT_FALSE(sender.confirm_all());
  EXPECT_FALSE(sender.confirm_all());
  EXPECT_EQ(sender.counts().work_requests, 2U);
  EXPECT_TRUE(complete_one([](Token) {}));
  EXPECT_TRUE(sender.confirm_all());

  sender.respond({}, {}, {7, Token::Kind::kStagingBuffer});
  sender.submit();
  std::uint64_t freed = 0;
  EXPECT_TRUE(complete_one([&](Token token) { freed = token.value; }));
  EXPECT_EQ(freed, 7U);
}

TEST_F(RdmaSender, closing_gives_back_each_staging_buffer_once) {
  Buffer large(100000);
  const auto buffer = [](std::uint64_t value) { return Token{value, Token::Kind::kStagingBuffer}; };
  sender.respond({}, {}, buffer(1));
  sender.submit();
  sender.respond({}, {}, buffer(2));
  sender.copy({.local = large, .completion = nvme::Completion{}, .token = buffer(3)});
  std::vector<std::uint64_t> freed;
  sender.abandon([&](Token token) {
    if (token.kind == Token::Kind::kStagingBuffer) freed.push_back(token.value);
  });
  EXPECT_EQ(freed, (std::vector<std::uint64_t>{1, 2, 3}));
}

}  // namespace
}  // namespace farblock::target::nvmf::rdma
