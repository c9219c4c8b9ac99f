// The steps of DH-HMAC-CHAP, and what a host can get wrong. tests/e2e/test_nvme_keys.py checks the
// arithmetic of every hash and group against a host of its own.
#include "keys.h"
#include "support/testing.h"
#include "target/nvmf/auth/chap_exchange.h"
#include "target/nvmf/auth/dh_key.h"
#include "target/nvmf/auth/host_secrets.h"

namespace farblock::target::nvmf {
namespace {

using namespace std::string_literals;
using nvme::auth::Group;
using nvme::auth::Reason;
using Step = ChapExchange::Step;

// Every message is of transaction 0x0107.
const std::string kSuccess2 = "\x01\x04\0\0\x07\x01"s + std::string(10, '\0');
const std::string kFailure2 = "\0\xf0\0\0\x07\x01\x01\x01"s;

std::string negotiate(std::string hashes = "\x01", std::string groups = "\0"s) {
  std::string message = "\0\0\0\0\x07\x01\0\x01\x01\0"s;
  message += {static_cast<char>(hashes.size()), static_cast<char>(groups.size())};
  hashes.resize(30);
  groups.resize(30);
  return message + hashes + groups;
}

std::string with_byte(std::string message, std::size_t at, char value) {
  message.at(at) = value;
  return message;
}

nvme::Command auth_command(std::uint8_t type, std::uint32_t length_bytes) {
  return {.opcode = nvme::Command::kFabrics,
          .nsid = type,
          .sgl = {0, length_bytes},
          .cdw10 = 0xe9010100,
          .cdw11 = length_bytes};
}

class Chap : public testing::Test {
 protected:
  Step send(const std::string& message) {
    return exchange.on_command(auth_command(nvme_fabrics_type_auth_send, message.size()),
                               bytes_of_text(message), keys);
  }

  Step receive(std::uint32_t room_bytes = 4096) {
    return exchange.on_command(auth_command(nvme_fabrics_type_auth_receive, room_bytes), {}, keys);
  }

  std::string challenge_for(const std::string& offer) {
    EXPECT_FALSE(send(offer).failure);
    return std::string(text_of(receive().reply.data));
  }

  // Starts a transaction with SHA-256 and no group, and returns the reply that it asks for.
  std::string reply_with(const Key& key, bool both_ways = false) {
    const std::string challenge = challenge_for(negotiate());
    const std::string text = challenge.substr(16, 32) + challenge.substr(12, 4) +
                             "\x07\x01\0HostHost"s + kHostNqn + '\0' + kDiskNqn;
    Hmac hmac;
    const HashValue response =
        hmac(host_secret(hmac, key, SecretUse::kHost, kHostNqn), {bytes_of_text(text)});
    return "\x01\x02\0\0\x07\x01\x20\0"s + static_cast<char>(both_ways) + "\0\0\0\x09\0\0\0"s +
           std::string(text_of(response)) + std::string(32, 'c');
  }

  Step prove(const Key& key, bool both_ways = false) {
    EXPECT_FALSE(send(reply_with(key, both_ways)).proved);
    return receive();
  }

  void expect_failure(const std::string& message, Reason reason, std::string_view words) {
    SCOPED_TRACE(words);
    EXPECT_EQ(send(message).reply.status, nvme::Status::kSuccess);
    const Step step = receive();
    EXPECT_FALSE(step.proved);
    EXPECT_EQ(step.reply.status, nvme::Status::kSuccess);
    ASSERT_EQ(step.reply.data.size(), 4096U);
    EXPECT_EQ(text_of(step.reply.data).substr(0, 2), "\0\xf1"s);
    EXPECT_EQ(static_cast<Reason>(step.reply.data[7]), reason);
    EXPECT_NE(complaint(step).find(words), std::string::npos) << complaint(step);
  }

  static std::string complaint(const Step& step) {
    return step.failure ? step.failure->message : "";
  }
  static std::string proved_name(const Step& step) { return step.proved ? step.proved->name : ""; }

  std::vector<NamedKey> keys = numbered_keys(2);
  ChapExchange exchange{kHostNqn, kDiskNqn};
};

TEST(HostSecrets, never_change) {
  const auto text = [](SecretUse use) { return host_secret_text(numbered_key(0), use, kHostNqn); };
  EXPECT_EQ(text(SecretUse::kHost), "DHHC-1:00:0OD5cnjjl3whh+Vp2F8aNwVlUB5L/22Leumkz8jRewPQOKVc:");
  EXPECT_EQ(text(SecretUse::kController),
            "DHHC-1:00:NtdDHuurcgEfXQOCdMcCvsPsUGZnrvcldW8zqPVjmdY9C1nP:");
  EXPECT_EQ(text(SecretUse::kTls),
            "NVMeTLSkey-1:01:g8YgTuydMqQ9KuxfdF2ZNEV7SXoNBCEx2C2dapzg9jGFdmlx:");
}

TEST(DhKey, agrees_with_a_peer_and_is_new_each_time) {
  const DhKey one(Group::k2048);
  const DhKey other(Group::k2048);
  EXPECT_NE(one.public_value(), other.public_value());
  const auto key = one.session_key(other.public_value(), Hash::kSha384).value_or(HashValue());
  const auto same = other.session_key(one.public_value(), Hash::kSha384).value_or(HashValue());
  EXPECT_EQ(key.size_bytes, 48U);
  EXPECT_EQ(key.octets, same.octets);
}

TEST_F(Chap, finds_the_key_among_as_many_as_a_target_can_have) {
  keys = numbered_keys(kMaxKeys);
  EXPECT_EQ(proved_name(prove(numbered_key(700))), "key700");
}

TEST_F(Chap, takes_the_cheapest_hash_and_the_cheapest_real_group) {
  EXPECT_EQ(challenge_for(negotiate("\x7f\x03\x02", "\0\x63\x03\x02"s)).substr(8, 2), "\x02\x02");
}

TEST_F(Chap, proves_nothing_before_the_host_has_accepted_our_answer) {
  EXPECT_FALSE(prove(numbered_key(0), true).proved);
  EXPECT_EQ(proved_name(send(kSuccess2)), "key0");
}

TEST_F(Chap, refuses_a_wrong_secret_and_a_replayed_reply) {
  expect_failure(reply_with(numbered_key(9)), Reason::kFailed, "none of the target's keys");
  const std::string reply = reply_with(numbered_key(0));
  send(reply);
  EXPECT_TRUE(receive().proved);
  challenge_for(negotiate());
  expect_failure(reply, Reason::kFailed, "none of the target's keys");
}

TEST_F(Chap, refuses_a_key_that_is_removed_during_the_transaction) {
  send(reply_with(numbered_key(0)));
  keys.pop_back();
  const Step step = receive();
  EXPECT_TRUE(step.failure && !step.proved);
  EXPECT_EQ(text_of(step.reply.data).substr(0, 2), "\0\xf1"s);

  prove(numbered_key(1), true);
  keys.clear();
  EXPECT_EQ(send(kSuccess2).reply.status,
            nvme::error(NVME_SC_AUTH_REQUIRED, NVME_SCT_CMD_SPECIFIC));
}

TEST_F(Chap, lets_a_live_queue_change_its_key_but_not_its_name) {
  keys.push_back({"key0", numbered_key(5)});
  EXPECT_EQ(proved_name(prove(numbered_key(0))), "key0");
  const Step again = prove(numbered_key(5));
  EXPECT_TRUE(again.proved && again.proved->key == numbered_key(5));
  expect_failure(reply_with(numbered_key(1)), Reason::kFailed, "now proves key 'key1'");
}

TEST_F(Chap, a_host_that_rejects_our_answer_is_refused_unless_it_is_in_already) {
  prove(numbered_key(0), true);
  EXPECT_NE(complaint(send(kFailure2)).find("rejects the target's proof"), std::string::npos);

  EXPECT_TRUE(prove(numbered_key(0)).proved);
  prove(numbered_key(0), true);
  const Step step = send(kFailure2);
  EXPECT_FALSE(step.failure || step.proved);
  EXPECT_TRUE(prove(numbered_key(0)).proved);
}

TEST_F(Chap, explains_an_offer_that_it_cannot_take) {
  expect_failure(negotiate("\x04"), Reason::kUnusableHash, "SHA-256");
  expect_failure(negotiate("\x01", "\x06"), Reason::kUnusableGroup, "ffdhe2048");
  expect_failure(negotiate("\x01", ""), Reason::kUnusableGroup, "ffdhe2048");
  expect_failure(with_byte(negotiate(), 6, 2), Reason::kConcatenationMismatch, "--concat");
  expect_failure(with_byte(negotiate(), 8, 2), Reason::kUnusableProtocol, "other protocols");
  expect_failure(with_byte(negotiate(), 10, 31), Reason::kIncorrectPayload, "too long");
  expect_failure(with_byte(negotiate(), 1, 9), Reason::kIncorrectMessage, "unknown kind");
}

TEST_F(Chap, refuses_a_message_that_is_cut_short_anywhere) {
  for (std::size_t size = 0; size < negotiate().size(); ++size) {
    expect_failure(negotiate().substr(0, size), Reason::kIncorrectPayload, "cut short");
  }
  for (std::size_t size = 0; size < 16 + 2 * 32; ++size) {
    expect_failure(reply_with(numbered_key(0)).substr(0, size), Reason::kIncorrectPayload,
                   "cut short");
  }
}

TEST_F(Chap, refuses_a_reply_with_a_wrong_field) {
  const auto changed = [&](std::size_t at, char value) {
    return with_byte(reply_with(numbered_key(0), true), at, value);
  };
  expect_failure(changed(4, 8), Reason::kIncorrectPayload, "another transaction");
  expect_failure(changed(6, 0), Reason::kIncorrectPayload, "wrong length");
  expect_failure(changed(8, 2), Reason::kIncorrectPayload, "challenge is malformed");
  expect_failure(changed(12, 0), Reason::kIncorrectPayload, "challenge is malformed");
  expect_failure(changed(10, 4) + "1234", Reason::kIncorrectPayload, "Diffie-Hellman");

  const std::string reply = reply_with(numbered_key(0), true);
  send(kFailure2);
  const std::string ours = challenge_for(negotiate()).substr(16, 32);
  expect_failure(reply.substr(0, 48) + ours, Reason::kFailed, "our challenge back");
}

TEST_F(Chap, refuses_steps_that_are_out_of_order) {
  const nvme::Status out_of_order = nvme::error(NVME_SC_CMD_SEQ_ERROR);
  EXPECT_EQ(receive().reply.status, out_of_order);
  expect_failure(kSuccess2, Reason::kIncorrectMessage, "out of order");
  challenge_for(negotiate());
  expect_failure(kSuccess2, Reason::kIncorrectMessage, "out of order");
  challenge_for(negotiate());
  expect_failure(negotiate(), Reason::kIncorrectMessage, "out of order");

  // A host must not get past a failure by not fetching it.
  send(reply_with(numbered_key(9), true));
  const Step step = send(kSuccess2);
  EXPECT_TRUE(step.failure && !step.proved);
  EXPECT_EQ(step.reply.status, out_of_order);
}

TEST_F(Chap, refuses_a_command_with_a_wrong_field) {
  const nvme::Status invalid = nvme::error(NVME_SC_INVALID_FIELD);
  for (const std::uint32_t room_bytes : {47U, 1U << 30}) {
    send(negotiate());
    EXPECT_EQ(receive(room_bytes).reply.status, invalid);
  }
  nvme::Command command = auth_command(nvme_fabrics_type_auth_receive, 4096);
  command.cdw11 = 2048;
  EXPECT_EQ(exchange.on_command(command, {}, keys).reply.status, invalid);
  command.cdw11 = 4096;
  command.cdw10 = 0xea010100;
  EXPECT_EQ(exchange.on_command(command, {}, keys).reply.status, invalid);
}

}  // namespace
}  // namespace farblock::target::nvmf
