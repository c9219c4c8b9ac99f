// NVMe/TCP's TLS: the pre-shared keys that a ClientHello offers, which we parse before OpenSSL.
#include "fuzz/targets.h"
#include "protocol/nvme/names.h"
#include "target/nvmf/auth/tls_psk.h"

namespace farblock::fuzz {
namespace {

// A list of TLS, which starts with its big-endian length.
std::string tls_vector(Input& input, std::size_t length_field_bytes, const std::string& content) {
  const std::uint64_t length_bytes = input.usually(content.size());
  std::string field;
  while (length_field_bytes-- > 0)
    field += static_cast<char>(length_bytes >> 8 * length_field_bytes);
  return field + content;
}

std::string psk_identity(Input& input) {
  const bool has_digest = input.flip();
  std::string text = has_digest ? "NVMe1R01 " : "NVMe0R01 ";
  for (const char* after : {" ", has_digest ? " " : ""}) {
    text.append(input.flip() ? input.usually(223) % 300 : 8, 'n').append(after);
  }
  if (has_digest) text.append(44, 'A');
  if (input.below(4) == 1) input.damage(std::as_writable_bytes(std::span(text)));
  return text;
}

}  // namespace

void fuzz_psk(Input& input) {
  static const std::array keys = {
      NamedKey{"host", Key::from_secret(std::array<std::byte, kKeyBytes>{})}};
  std::string identities;
  std::string binders;
  for (std::size_t left = 1 + input.below(3); left > 0; --left) {
    identities += tls_vector(input, 2, psk_identity(input)) + "age!";
    binders += tls_vector(input, 1, std::string(input.usually(32) % 256, 'b'));
  }
  std::string right = tls_vector(input, 2, identities);
  right += tls_vector(input, 2, binders);
  const Buffer extension =
      input.usually(Buffer(bytes_of_text(right).begin(), bytes_of_text(right).end()));
  const Buffer hello(input.usually(extension.size() + 100) % 4096);

  const auto offer = target::nvmf::PskOffer::parse(hello, extension);
  reach(offer ? "offer" : "no offer");
  if (!offer) return;
  require(nvme::check_host_nqn(offer->identity.host_nqn) &&
              nvme::check_host_nqn(offer->identity.subsystem_nqn),
          "an identity has valid names");
  require(!target::nvmf::find_psk(*offer, keys), "a binder that is made up fits no key");
}

}  // namespace farblock::fuzz
