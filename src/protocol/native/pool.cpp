#include "protocol/native/pool.h"

#include "os/error.h"

namespace farblock::protocol {
namespace {

constexpr std::size_t kQuotedBytes = 64;

Result<> check_volume_name(const std::string& name) {
  if (is_volume_name(name)) return {};
  return fail(Errc::kInvalidArgument,
              "'{}' cannot name a volume; use 1 to {} bytes, with no slash or control character",
              printable(name, kQuotedBytes), kMaxNameBytes);
}

Result<> check_texts(const PoolRequest& request) {
  FARBLOCK_TRY(check_volume_name(request.name));
  if (!request.source.empty() || request.step == Step::kSnapshot) {
    FARBLOCK_TRY(check_volume_name(request.source));
  }
  for (const auto* list : {&request.readers, &request.writers, &request.hosts}) {
    for (const std::string& entry : *list) {
      if (is_initiator_name(entry)) continue;
      return fail(Errc::kInvalidArgument,
                  "'{}' cannot name a {}; use 1 to {} bytes, with no control character",
                  printable(entry, kQuotedBytes), list == &request.hosts ? "host" : "key",
                  kMaxNameBytes);
    }
  }
  return {};
}

bool take_field(std::string_view& text, std::string& into) {
  const std::size_t end = text.find('\n');
  if (end == std::string_view::npos) return false;
  into = text.substr(0, end);
  text.remove_prefix(end + 1);
  return true;
}

bool take_fields(std::string_view& text, std::size_t count, std::vector<std::string>& into) {
  while (into.size() < count) {
    if (!take_field(text, into.emplace_back())) return false;
  }
  return true;
}

}  // namespace

Error no_pool() {
  return {Errc::kUnsupported,
          "the target has no pool; start it with --pool dir:PATH, or add [pool] to its file"};
}

Result<Control> PoolRequest::encode() const {
  FARBLOCK_TRY(check_texts(*this));
  Control request{.step = step, .text = name + '\n' + source + '\n'};
  for (const auto* list : {&readers, &writers, &hosts}) {
    for (const std::string& entry : *list) request.text += entry + '\n';
  }
  constexpr std::size_t kRoomBytes = kMaxControlBytes - sizeof(PoolRequestBody);
  if (request.text.size() > kRoomBytes) {
    return fail(Errc::kInvalidArgument,
                "the names of the volumes, keys and hosts take {} bytes, and a command has room "
                "for {}; name fewer keys or hosts",
                request.text.size(), kRoomBytes);
  }
  request.set_body(PoolRequestBody{.size_bytes = size_bytes,
                                   .iops = limits.iops,
                                   .bytes_per_second = limits.bytes_per_second,
                                   .block_size_bytes = block_size_bytes,
                                   .flags = (shared ? PoolRequestBody::kShared : 0) |
                                            (direct ? PoolRequestBody::kDirect : 0) |
                                            (force ? PoolRequestBody::kForce : 0),
                                   .readers = static_cast<std::uint16_t>(readers.size()),
                                   .writers = static_cast<std::uint16_t>(writers.size()),
                                   .hosts = static_cast<std::uint16_t>(hosts.size()),
                                   .reserved = 0});
  return request;
}

Result<PoolRequest> PoolRequest::parse(const Control& request) {
  using Body = PoolRequestBody;
  const auto malformed = [&] {
    return fail(Errc::kProtocol, "the {} is malformed", name_of(request.step));
  };
  const auto body = request.body_as<Body>();
  if (!body) return malformed();
  if ((body->flags & ~(Body::kShared | Body::kDirect | Body::kForce)) != 0) {
    return fail(Errc::kUnsupported,
                "the {} has an option that this target does not know; upgrade the target",
                name_of(request.step));
  }
  PoolRequest parsed{.step = request.step,
                     .size_bytes = body->size_bytes,
                     .block_size_bytes = body->block_size_bytes,
                     .shared = (body->flags & Body::kShared) != 0,
                     .direct = (body->flags & Body::kDirect) != 0,
                     .force = (body->flags & Body::kForce) != 0,
                     .limits = {body->iops, body->bytes_per_second}};
  std::string_view text = request.text;
  if (!take_field(text, parsed.name) || !take_field(text, parsed.source) ||
      !take_fields(text, body->readers, parsed.readers) ||
      !take_fields(text, body->writers, parsed.writers) ||
      !take_fields(text, body->hosts, parsed.hosts)) {
    return malformed();
  }
  FARBLOCK_TRY(check_texts(parsed));
  return parsed;
}

Control PoolOutcome::reply() const {
  Control message = listing.reply();
  const PoolOutcomeBody head{changed ? PoolOutcomeBody::kChanged : 0, sizeof(PoolOutcomeBody)};
  message.body.insert(message.body.begin(), bytes_of(head).begin(), bytes_of(head).end());
  return message;
}

Result<PoolOutcome> PoolOutcome::parse(Control reply) {
  const auto head = reply.body_as<PoolOutcomeBody>();
  if (!head || head->listing_offset_bytes > reply.body.size()) {
    return fail(Errc::kProtocol, "the reply to the {} is malformed", name_of(reply.step));
  }
  reply.body.erase(reply.body.begin(), reply.body.begin() + head->listing_offset_bytes.get());
  PoolOutcome outcome{.changed = (head->flags & PoolOutcomeBody::kChanged) != 0};
  FARBLOCK_TRY(assign(outcome.listing, Listing::parse(reply, "")));
  if (outcome.listing.volumes.size() != (reply.step == Step::kDelete ? 0 : 1)) {
    return fail(Errc::kProtocol, "the reply to the {} describes {} volumes", name_of(reply.step),
                outcome.listing.volumes.size());
  }
  return outcome;
}

}  // namespace farblock::protocol
