#include "protocol/native/listing.h"

#include "os/error.h"

namespace farblock::protocol {
namespace {

// The body is this and `count` of VolumeDescriptor; the text is their names, each ended by a slash.
struct ListingHeader {
  Le16 count;
  Le16 descriptor_bytes;  // Of each; a later version may append to them.
  Le32 more;
};
static_assert(sizeof(ListingHeader) == 8);

constexpr std::string_view kWildcardMark = " *";

// What follows the names: a line for each listener, an empty line, and a line for each volume.
std::string nvme_text_of(const Listing& page) {
  if (page.nvme_listeners.empty()) return "";
  std::string text;
  for (const NvmeListener& listener : page.nvme_listeners) {
    text += fmt::format("{}{}\n", listener.address, listener.is_wildcard ? kWildcardMark : "");
  }
  text += '\n';
  for (const ListEntry& volume : page.volumes) text += volume.nqn + '\n';
  return text;
}

// Returns nothing if the line has no end, is too long, or holds a control character.
std::optional<std::string_view> take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  if (line.size() == text.size() || (!line.empty() && !is_initiator_name(line))) return {};
  text.remove_prefix(line.size() + 1);
  return line;
}

bool parse_nvme_text(std::string_view text, Listing& page) {
  if (text.empty()) return true;
  for (;;) {
    const auto line = take_line(text);
    if (!line) return false;
    if (line->empty()) break;
    page.nvme_listeners.push_back(
        {std::string(line->substr(0, line->find(' '))), line->ends_with(kWildcardMark)});
  }
  for (ListEntry& volume : page.volumes) {
    const auto line = take_line(text);
    if (!line) return false;
    volume.nqn = *line;
  }
  return true;
}

}  // namespace

bool Listing::add(ListEntry volume) {
  volumes.push_back(std::move(volume));
  std::size_t size_bytes = sizeof(ListingHeader) + nvme_text_of(*this).size();
  for (const ListEntry& each : volumes)
    size_bytes += sizeof(VolumeDescriptor) + each.name.size() + 1;
  more = size_bytes > kMaxControlBytes;
  if (more) volumes.pop_back();
  return !more;
}

Control Listing::reply() const {
  Control page;
  page.set_body(ListingHeader{static_cast<std::uint16_t>(volumes.size()), sizeof(VolumeDescriptor),
                              more ? 1U : 0U});
  for (const ListEntry& volume : volumes) {
    page.append_to_body(volume.descriptor);
    page.text += volume.name + '/';
  }
  page.text += nvme_text_of(*this);
  return page;
}

Result<Listing> Listing::parse(const Control& reply, std::string_view after) {
  const auto malformed = [] { return fail(Errc::kProtocol, "the list of volumes is malformed"); };
  Bytes body = reply.body;
  const auto head = take<ListingHeader>(body);
  if (!head || head->descriptor_bytes < sizeof(VolumeDescriptor) ||
      body.size() / head->descriptor_bytes < head->count || (head->more != 0 && head->count == 0)) {
    return malformed();
  }
  Listing page{.more = head->more != 0};
  std::string_view names = reply.text;
  for (std::size_t i = 0; i < head->count; ++i) {
    Bytes entry = body.subspan(i * head->descriptor_bytes);
    const VolumeDescriptor descriptor = *take<VolumeDescriptor>(entry);
    const std::string_view name = names.substr(0, names.find('/'));
    if (name.size() == names.size() || !is_volume_name(name) || name <= after) return malformed();
    FARBLOCK_TRY(check(descriptor));
    page.volumes.push_back({std::string(name), descriptor});
    names.remove_prefix(name.size() + 1);
    after = name;
  }
  if (!parse_nvme_text(names, page)) return malformed();
  return page;
}

}  // namespace farblock::protocol
