#include "protocol/native/control.h"

#include <algorithm>
#include <bit>

#include "os/error.h"

namespace farblock::protocol {

Result<Hello> parse_hello(Bytes private_data) {
  // Every version starts with these two fields, whatever its length.
  Bytes front = private_data;
  const auto magic = take<Le32>(front);
  const auto version = take<Le16>(front);
  if (!magic || !version || *magic != kMagic) {
    return fail(Errc::kProtocol, "the peer does not speak farblock's block protocol");
  }
  if (*version != kVersion) {
    return fail(Errc::kUnsupported,
                "block protocol version {} cannot talk to version {}; upgrade the older side",
                version->get(), kVersion);
  }
  const auto hello = take<Hello>(private_data);
  if (!hello) return fail(Errc::kProtocol, "the peer's greeting is cut short");
  return *hello;
}

std::string name_of(Step step) {
  switch (step) {
    case Step::kQuery: return "query";
    case Step::kAttach: return "attach";
    case Step::kDrain: return "drain";
    case Step::kDetach: return "detach";
    case Step::kList: return "list";
    case Step::kResize: return "resize";
    case Step::kGrown: return "size notice";
    case Step::kMark: return "mark";
    case Step::kExtents: return "extents";
    case Step::kCreate: return "create";
    case Step::kSnapshot: return "snapshot";
    case Step::kDelete: return "delete";
    case Step::kProgress: return "progress notice";
  }
  return fmt::format("step {}", static_cast<unsigned>(step));
}

Result<> check(const VolumeDescriptor& volume) {
  const std::uint32_t block = volume.block_size_bytes;
  if (block < 512 || block > 65536 || !std::has_single_bit(block) || volume.size_bytes == 0 ||
      volume.size_bytes % block != 0) {
    return fail(Errc::kProtocol, "the target describes a volume of {} bytes in blocks of {}",
                volume.size_bytes.get(), block);
  }
  if (volume.identity == 0 || volume.max_request_bytes < block || volume.max_segments == 0 ||
      volume.max_queues == 0 || volume.max_depth == 0 || volume.max_regions == 0) {
    return fail(Errc::kProtocol, "the target states limits that allow no request");
  }
  return {};
}

Result<Control> Control::parse(Bytes header, Bytes payload, std::size_t max_bytes) {
  const auto head = take<ControlHeader>(header);
  if (!head || head->body_bytes > payload.size() || payload.size() > max_bytes) {
    return fail(Errc::kProtocol, "a control message is malformed");
  }
  const Bytes body = payload.first(head->body_bytes);
  return Control{static_cast<Step>(head->step.get()),
                 errc_from_wire(head->status),
                 head->sequence,
                 {body.begin(), body.end()},
                 std::string(text_of(payload.subspan(body.size())))};
}

ControlHeader Control::head() const {
  return {static_cast<std::uint16_t>(step), static_cast<std::uint16_t>(status), sequence,
          static_cast<std::uint32_t>(body.size()), 0};
}

std::vector<std::byte> Control::payload() const {
  const std::size_t max_bytes = is_large ? kMaxLargeReplyBytes : kMaxControlBytes;
  FARBLOCK_ASSERT(body.size() <= max_bytes);
  std::vector<std::byte> joined(std::min(body.size() + text.size(), max_bytes));
  const auto after_body = std::copy(body.begin(), body.end(), joined.begin());
  std::copy_n(bytes_of_text(text).begin(), joined.end() - after_body, after_body);
  return joined;
}

bool is_initiator_name(std::string_view name) {
  const auto is_control = [](unsigned char letter) { return letter < ' ' || letter == 0x7f; };
  return !name.empty() && name.size() <= kMaxNameBytes && std::ranges::none_of(name, is_control);
}

bool is_volume_name(std::string_view name) {
  return is_initiator_name(name) && name.find('/') == std::string_view::npos;
}

}  // namespace farblock::protocol
