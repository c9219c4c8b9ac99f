// A transaction has these messages. The host sends each of its own with an Authentication Send, and
// fetches each of ours with an Authentication Receive.
//
//   host:       Negotiate   its hashes and groups
//   controller: Challenge   our choice, a challenge and our public value
//   host:       Reply       its response and public value, and perhaps a challenge of its own
//   controller: Success1    with our response, if it has sent a challenge
//   host:       Success2    only if it has sent a challenge
//
// Either side can send a failure in place of its next message.
#include "target/nvmf/auth/chap_exchange.h"

#include <algorithm>

#include "fabric/auth/secret.h"
#include "os/error.h"
#include "target/nvmf/auth/dh_key.h"
#include "target/nvmf/auth/host_secrets.h"

namespace farblock::target::nvmf {

namespace auth = nvme::auth;

namespace {

constexpr nvme::Status kNotAuthenticated =
    nvme::error(NVME_SC_AUTH_REQUIRED, NVME_SCT_CMD_SPECIFIC);

ChapExchange::Step chap_refusal(nvme::Status status, const Error& cause) {
  return {.reply = {status},
          .failure = make_error(cause.code, "DH-HMAC-CHAP failed: {}", cause.message)};
}

Error wrong_host_secret() {
  return {Errc::kAccessDenied,
          "its secret belongs to none of the target's keys, or to another host NQN; get the right "
          "one with `farblock nvme-secrets`"};
}

}  // namespace

class ChapExchange::Transaction {
 public:
  explicit Transaction(std::uint16_t id) : id_(id) {}

  Step on_send(const ChapExchange& queue, const auth::HostMessage& message,
               std::span<const NamedKey> keys) {
    if (const auto* failure = std::get_if<auth::HostFailure>(&message.body)) {
      return on_host_failure(queue, failure->reason);
    }
    if (!unsent_.empty()) return out_of_order();
    if (awaits_ == Awaits::kSuccess) {
      // The host fetches nothing more, so only a status can tell it of an error.
      const bool accepted = std::holds_alternative<auth::HostSuccess>(message.body);
      return accepted && message.transaction == id_ ? finish(queue, keys) : out_of_order();
    }
    const auto* negotiate = std::get_if<auth::Negotiate>(&message.body);
    const auto* reply = std::get_if<auth::HostReply>(&message.body);
    if (const auto* fault = std::get_if<auth::Fault>(&message.body)) {
      refuse(fault->reason, {Errc::kProtocol, fault->why});
    } else if (message.transaction != id_) {
      refuse(auth::Reason::kIncorrectPayload,
             {Errc::kProtocol, "its message belongs to another transaction"});
    } else if (negotiate != nullptr && awaits_ == Awaits::kNegotiate) {
      on_negotiate(*negotiate);
    } else if (reply != nullptr && awaits_ == Awaits::kReply) {
      on_reply(queue, *reply, keys);
    } else {
      refuse(auth::Reason::kIncorrectMessage, {Errc::kProtocol, kOutOfOrder});
    }
    return {};
  }

  Step on_receive(const ChapExchange& queue, std::size_t room_bytes,
                  std::span<const NamedKey> keys) {
    if (unsent_.empty()) return out_of_order();
    if (unsent_.size() > room_bytes) {
      return chap_refusal(nvme::error(NVME_SC_INVALID_FIELD),
                          {Errc::kProtocol, "it has too little room for the answer"});
    }
    Step step;
    if (awaits_ == Awaits::kNothing) {
      step = refusal_ ? chap_refusal(kNotAuthenticated, *refusal_) : finish(queue, keys);
      if (step.failure && !refusal_) unsent_ = auth::failure_message(id_, auth::Reason::kFailed);
    }
    // The message carries a failure, and the command that fetches it succeeds.
    step.reply = {.data = std::exchange(unsent_, {})};
    step.reply.data.resize(room_bytes);
    return step;
  }

  [[nodiscard]] bool has_ended() const { return awaits_ == Awaits::kNothing && unsent_.empty(); }

  static Step out_of_order() {
    return chap_refusal(nvme::error(NVME_SC_CMD_SEQ_ERROR), {Errc::kProtocol, kOutOfOrder});
  }

 private:
  /// The host's next message, once it has fetched `unsent_`.
  enum class Awaits : std::uint8_t { kNegotiate, kReply, kSuccess, kNothing };

  static constexpr const char* kOutOfOrder = "its messages are out of order";

  void refuse(auth::Reason reason, Error why) {
    refusal_ = std::move(why);
    unsent_ = auth::failure_message(id_, reason);
    awaits_ = Awaits::kNothing;
  }

  void on_negotiate(const auth::Negotiate& offer) {
    // The cheapest choices. A secret has 256 random bits, so larger ones would add nothing.
    hash_ = offer.hashes.front();
    const auto real = std::ranges::upper_bound(offer.groups, auth::Group::kNull);
    const auth::Group group = real != offer.groups.end() ? *real : auth::Group::kNull;
    if (group != auth::Group::kNull) dh_key_.emplace(group);
    challenge_ = random_value(hash_);
    while (sequence_ == 0) {
      std::memcpy(&sequence_, random_value(hash_).octets.data(), sizeof(sequence_));
    }
    unsent_ = auth::challenge_message(id_, hash_, group, sequence_, challenge_,
                                      dh_key_ ? dh_key_->public_value() : std::vector<std::byte>());
    awaits_ = Awaits::kReply;
  }

  void on_reply(const ChapExchange& queue, const auth::HostReply& reply,
                std::span<const NamedKey> keys) {
    using farblock::detail::same_bytes;
    if (reply.response.size() != challenge_.size_bytes) {
      return refuse(auth::Reason::kIncorrectPayload,
                    {Errc::kProtocol, "its response has a wrong length"});
    }
    if (same_bytes(reply.challenge, challenge_)) {
      return refuse(auth::Reason::kFailed, {Errc::kProtocol, "it has sent our challenge back"});
    }
    std::optional<HashValue> session_key;
    if (dh_key_) session_key = dh_key_->session_key(reply.public_value, hash_);
    if (dh_key_ ? !session_key : !reply.public_value.empty()) {
      return refuse(auth::Reason::kIncorrectPayload,
                    {Errc::kProtocol, "its Diffie-Hellman value is invalid"});
    }
    dh_key_.reset();

    Hmac sha256;
    Hmac hmac(hash_);
    const auto augment = [&](Bytes challenge) {
      return session_key ? std::string(text_of(hmac(*session_key, {challenge})))
                         : std::string(text_of(challenge));
    };
    const std::string host_text = proof_text(augment(challenge_), sequence_, "HostHost",
                                             queue.host_nqn_, queue.subsystem_nqn_);
    for (const NamedKey& named : keys) {
      const HashValue secret = host_secret(sha256, named.key, SecretUse::kHost, queue.host_nqn_);
      if (same_bytes(hmac(secret, {bytes_of_text(host_text)}), reply.response)) key_ = named.key;
    }
    if (const auto accepted = accepted_key(queue, keys); !key_ || !accepted) {
      return refuse(auth::Reason::kFailed, accepted.error());
    }

    HashValue response;
    if (!reply.challenge.empty()) {
      const std::string text = proof_text(augment(reply.challenge), reply.sequence, "Controller",
                                          queue.subsystem_nqn_, queue.host_nqn_);
      response = hmac(host_secret(sha256, *key_, SecretUse::kController, queue.host_nqn_),
                      {bytes_of_text(text)});
    }
    unsent_ = auth::success_message(id_, hash_, response);
    awaits_ = reply.challenge.empty() ? Awaits::kNothing : Awaits::kSuccess;
  }

  Step on_host_failure(const ChapExchange& queue, auth::Reason reason) {
    const bool rejects_us =
        std::exchange(awaits_, Awaits::kNothing) == Awaits::kSuccess && unsent_.empty();
    unsent_.clear();
    // Linux authenticates anew when either of its two secrets is replaced, so it always rejects us
    // once on its way to a new key. It has proved itself, and may close the queue if it wants to.
    if (rejects_us && queue.proved_name_) return {};
    Step step = chap_refusal(
        kNotAuthenticated,
        rejects_us ? Error{Errc::kAccessDenied,
                           "it has proved its key, but rejects the target's proof; give it the "
                           "controller's secret that `farblock nvme-secrets` prints for that key"}
                   : make_error(Errc::kProtocol, "it has given up, with reason {}",
                                static_cast<unsigned>(reason)));
    step.reply = {};
    return step;
  }

  // What a response is the HMAC of.
  [[nodiscard]] std::string proof_text(std::string challenge, Le32 sequence, std::string_view role,
                                       std::string_view prover, std::string_view verifier) const {
    constexpr char kNoConcatenation = 0;
    return std::move(challenge) + raw_text_of(sequence) + raw_text_of(Le16(id_)) +
           kNoConcatenation + fmt::format("{}{}{}{}", role, prover, '\0', verifier);
  }

  [[nodiscard]] Result<NamedKey> accepted_key(const ChapExchange& queue,
                                              std::span<const NamedKey> keys) const {
    const auto named =
        std::ranges::find_if(keys, [&](const NamedKey& each) { return key_ == each.key; });
    if (named == keys.end()) return fail(wrong_host_secret());
    if (queue.proved_name_ && named->name != *queue.proved_name_) {
      return fail(Errc::kAccessDenied,
                  "it came with key '{}', and now proves key '{}'; disconnect it to change names",
                  printable(*queue.proved_name_), printable(named->name));
    }
    return *named;
  }

  // A reload may have removed the key since the reply was checked.
  Step finish(const ChapExchange& queue, std::span<const NamedKey> keys) {
    awaits_ = Awaits::kNothing;
    const auto accepted = accepted_key(queue, keys);
    if (!accepted) return chap_refusal(kNotAuthenticated, accepted.error());
    return {.proved = *accepted};
  }

  const std::uint16_t id_;
  Awaits awaits_ = Awaits::kNegotiate;
  std::vector<std::byte> unsent_;  // Our next message.
  std::optional<Error> refusal_;   // Set if that is a failure.
  Hash hash_ = Hash::kSha256;
  HashValue challenge_;
  std::uint32_t sequence_ = 0;
  std::optional<DhKey> dh_key_;
  std::optional<Key> key_;  // That the host's response fits.
};

ChapExchange::ChapExchange(std::string host_nqn, std::string subsystem_nqn)
    : host_nqn_(std::move(host_nqn)), subsystem_nqn_(std::move(subsystem_nqn)) {}
ChapExchange::ChapExchange(ChapExchange&&) noexcept = default;
ChapExchange& ChapExchange::operator=(ChapExchange&&) noexcept = default;
ChapExchange::~ChapExchange() = default;

ChapExchange::Step ChapExchange::on_command(const nvme::Command& command, Bytes data,
                                            std::span<const NamedKey> keys) {
  Step step;
  if (const auto length_bytes = auth::check_command(command); !length_bytes) {
    step = chap_refusal(nvme::error(NVME_SC_INVALID_FIELD), length_bytes.error());
  } else if (command.fabrics_type() == nvme_fabrics_type_auth_send) {
    const auth::HostMessage message = auth::parse_host_message(data);
    if (!transaction_) transaction_ = std::make_unique<Transaction>(message.transaction);
    step = transaction_->on_send(*this, message, keys);
  } else {
    step = transaction_ ? transaction_->on_receive(*this, *length_bytes, keys)
                        : Transaction::out_of_order();
  }
  if (step.proved) proved_name_ = step.proved->name;
  if (step.failure || transaction_->has_ended()) transaction_.reset();
  return step;
}

}  // namespace farblock::target::nvmf
