#include "fuzz/nvme_chap.h"

#include "fuzz/targets.h"
#include "target/nvmf/auth/host_secrets.h"

namespace farblock::fuzz {
namespace {

namespace nvmf = target::nvmf;

constexpr std::uint16_t kTransaction = 7;

struct ChapChallenge {
  std::array<Le16, 3> head;
  std::uint8_t hash_bytes;
  std::uint8_t reserved;
  nvmf::Hash hash;
  std::uint8_t group;
  Le16 public_value_bytes;
  Le32 sequence;
};

Buffer chap_head(std::uint16_t kind) { return joined(Le16(kind), Le16(0), Le16(kTransaction)); }

void extend(Buffer& message, Bytes more) {
  message.insert(message.end(), more.begin(), more.end());
}

Buffer negotiate_message(Input& input) {
  const std::uint8_t hash = 1 + input.below(3);
  const std::uint8_t group = input.below(32) == 1;  // A key exchange is slow.
  Buffer message = chap_head(0x0000);
  extend(message, bytes_of(std::array<std::uint8_t, 36>{0, 1, 1, 0, 1, 1, hash}));
  extend(message, bytes_of(std::array<std::uint8_t, 30>{group}));
  return message;
}

// `rest` follows the challenge's fields.
Buffer reply_message(const ChapChallenge& fields, Bytes rest, const nvmf::HashValue& secret,
                     const std::string& names, bool both_ways) {
  nvmf::Hmac hmac(fields.hash);
  std::string challenge(text_of(rest.first(fields.hash_bytes)));
  Buffer public_value(fields.public_value_bytes);
  if (!public_value.empty()) {
    // The host's exponent is 1, so the shared secret is the controller's public value.
    public_value.back() = std::byte{2};
    const nvmf::HashValue session_key =
        nvmf::hash_of(fields.hash, rest.subspan(fields.hash_bytes, public_value.size()));
    challenge = text_of(hmac(session_key, {bytes_of_text(challenge)}));
  }
  const std::string proof = challenge + raw_text_of(fields.sequence) +
                            raw_text_of(Le16(kTransaction)) + '\0' + "HostHost" + names;
  Buffer message = chap_head(0x0201);
  extend(message, joined(Le16(fields.hash_bytes), Le16(both_ways), fields.public_value_bytes,
                         Le32(both_ways)));
  extend(message, hmac(secret, {bytes_of_text(proof)}));
  extend(message, Buffer(fields.hash_bytes));
  extend(message, public_value);
  return message;
}

}  // namespace

void authenticate(Input& input, const Key& key, const std::string& host,
                  const std::string& subsystem, const RunNvmeCommand& run) {
  const auto command = [&](std::uint32_t type, std::uint32_t size_bytes) {
    const std::uint32_t protocol = input.usually(0xe9010100);
    const std::uint32_t length_bytes = input.usually(size_bytes);
    return nvme_command(nvme::Command::kFabrics, type, {protocol, length_bytes}, size_bytes);
  };
  const auto send = [&](const Buffer& right) {
    Buffer message = input.rarely() ? chap_head(input.flip() ? 0xf000 : 0x0401) : right;
    message = input.usually(message);
    if (!input.rarely())
      run(with_data(command(nvme_fabrics_type_auth_send, message.size()), message));
  };
  const auto receive = [&] {
    return run(command(nvme_fabrics_type_auth_receive, input.usually(4096))).value_or(Buffer());
  };

  send(negotiate_message(input));
  const Buffer challenge = receive();
  Bytes rest = challenge;
  const auto fields = take<ChapChallenge>(rest);
  if (!fields || fields->head[0] != 0x0101) return;
  require(rest.size() >= std::size_t{fields->hash_bytes} + fields->public_value_bytes,
          "a challenge is complete");
  nvmf::Hmac sha256;
  const bool both_ways = input.flip();
  send(reply_message(*fields, rest, nvmf::host_secret(sha256, key, nvmf::SecretUse::kHost, host),
                     host + '\0' + subsystem, both_ways));
  receive();
  if (both_ways) send(chap_head(0x0401));
}

}  // namespace farblock::fuzz
