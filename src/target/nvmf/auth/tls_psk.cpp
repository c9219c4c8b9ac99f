#include "target/nvmf/auth/tls_psk.h"

#include "fabric/auth/secret.h"
#include "os/error.h"
#include "protocol/nvme/names.h"
#include "target/nvmf/auth/host_secrets.h"

namespace farblock::target::nvmf {
namespace {

// How a host encodes the arguments of HKDF-Expand-Label. Both are equally strong.
enum class LabelForm : std::uint8_t {
  kStandard,    // RFC 8446, 7.1: SPDK, and libnvme from 1.16.
  kOldLibnvme,  // libnvme 1.7 to 1.15: the length is little-endian, and the texts have none.
};

// HKDF with SHA-256, for outputs of that size.
struct PskDerivation {
  HashValue extract(Bytes secret) { return hmac(std::array<std::byte, 32>{}, {secret}); }

  HashValue expand(Bytes key, std::string_view label, std::string_view context,
                   LabelForm form = LabelForm::kStandard) {
    constexpr std::string_view kPrefix = "tls13 ";
    const bool standard = form == LabelForm::kStandard;
    std::string info = standard ? std::string{0, 32} : std::string{32, 0};
    if (standard) info += static_cast<char>(kPrefix.size() + label.size());
    info.append(kPrefix).append(label);
    if (standard) info += static_cast<char>(context.size());
    return hmac(key, {bytes_of_text(info.append(context).append(1, 1))});
  }

  bool fits_digest(Bytes retained, const PskIdentity& identity) {
    const std::string names =
        identity.host_nqn + " " + identity.subsystem_nqn + " NVMe-over-Fabrics";
    const std::string digest = to_base64(hmac(retained, {bytes_of_text(names)}));
    return farblock::detail::same_bytes(bytes_of_text(digest), bytes_of_text(identity.digest));
  }

  // RFC 8446, 4.2.11.2.
  bool fits_binder(Bytes psk, const PskOffer& offer) {
    const HashValue binder_key = expand(extract(psk), "ext binder", text_of(hash_of_nothing));
    const HashValue binder = hmac(expand(binder_key, "finished", ""), {offer.hello_hash});
    return farblock::detail::same_bytes(binder, bytes_of_text(offer.binder));
  }

  std::optional<HashValue> psk_from(const Key& key, const PskOffer& offer) {
    const PskIdentity& identity = offer.identity;
    const HashValue configured =
        extract(host_secret(hmac, key, SecretUse::kTls, identity.host_nqn));
    for (const LabelForm form : {LabelForm::kStandard, LabelForm::kOldLibnvme}) {
      const HashValue retained = expand(configured, "HostNQN", identity.host_nqn, form);
      const bool has_digest = !identity.digest.empty();
      if (has_digest && !fits_digest(retained, identity)) continue;
      const HashValue input = extract(retained);
      if (has_digest) {
        const HashValue psk = expand(input, "nvme-tls-psk", "01 " + identity.digest, form);
        if (fits_binder(psk, offer)) return psk;
      }
      // The whole identity is the context in version 0, and with libnvme before 1.10 in both.
      const HashValue psk = expand(input, "nvme-tls-psk", identity.text, form);
      if (fits_binder(psk, offer)) return psk;
    }
    return std::nullopt;
  }

  Hmac hmac;
  const HashValue hash_of_nothing = hash_of(Hash::kSha256, {});
};

// Takes a list off the front of `bytes`, which starts with its big-endian length.
std::optional<Bytes> take_tls_vector(Bytes& bytes, std::size_t length_field_bytes) {
  if (bytes.size() < length_field_bytes) return std::nullopt;
  std::size_t size_bytes = 0;
  for (const std::byte byte : bytes.first(length_field_bytes)) {
    size_bytes = size_bytes << 8 | std::to_integer<std::size_t>(byte);
  }
  if (!within(length_field_bytes, size_bytes, bytes.size())) return std::nullopt;
  const Bytes content = bytes.subspan(length_field_bytes, size_bytes);
  bytes = bytes.subspan(length_field_bytes + size_bytes);
  return content;
}

}  // namespace

std::optional<PskIdentity> PskIdentity::parse(std::string_view text) {
  constexpr std::size_t kDigestLetters = 44;
  std::vector<std::string> words(1);
  for (const char letter : text) {
    if (letter != ' ') {
      words.back() += letter;
    } else if (words.emplace_back(); words.size() > 4) {
      return std::nullopt;
    }
  }
  const bool version_0 = words[0] == "NVMe0R01" && words.size() == 3;
  const bool version_1 =
      words[0] == "NVMe1R01" && words.size() == 4 && words[3].size() == kDigestLetters;
  if (!(version_0 || version_1) || !nvme::check_host_nqn(words[1]) ||
      !nvme::check_host_nqn(words[2])) {
    return std::nullopt;
  }
  return PskIdentity{std::string(text), words[1], words[2], version_1 ? words[3] : ""};
}

std::optional<PskOffer> PskOffer::parse(Bytes hello, Bytes extension) {
  auto identities = take_tls_vector(extension, 2);
  if (!identities || extension.size() > hello.size()) return std::nullopt;
  const Bytes covered = hello.first(hello.size() - extension.size());
  auto binders = take_tls_vector(extension, 2);
  while (binders) {
    const auto text = take_tls_vector(*identities, 2);
    const auto ticket_age = take<Le32>(*identities);
    const auto binder = take_tls_vector(*binders, 1);
    if (!text || !ticket_age || !binder) break;
    if (auto identity = PskIdentity::parse(text_of(*text))) {
      return PskOffer{std::move(*identity), hash_of(Hash::kSha256, covered),
                      std::string(text_of(*binder))};
    }
  }
  return std::nullopt;
}

std::optional<PskMatch> find_psk(const PskOffer& offer, std::span<const NamedKey> keys) {
  PskDerivation derivation;
  for (const NamedKey& named : keys) {
    if (const auto psk = derivation.psk_from(named.key, offer)) return PskMatch{named, *psk};
  }
  return std::nullopt;
}

}  // namespace farblock::target::nvmf
