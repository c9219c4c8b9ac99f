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
static_assert(kMaxLargeReplyBytes / sizeof(VolumeDescriptor) <= UINT16_MAX);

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

std::optional<std::uint64_t> if_known(std::uint64_t bytes) {
  return bytes == kUnknownBytes ? std::nullopt : std::optional(bytes);
}

std::size_t description_bytes(const Listing& page) {
  return sizeof(VolumeDescriptor) + (page.has_details ? sizeof(VolumeDetails) : 0);
}

VolumeDetails details_of(const ListEntry& volume) {
  return {volume.used_bytes.value_or(kUnknownBytes), volume.free_bytes.value_or(kUnknownBytes),
          (volume.in_pool ? VolumeDetails::kInPool : 0) |
              (volume.is_snapshot ? VolumeDetails::kSnapshot : 0) |
              (volume.may_attach ? 0 : VolumeDetails::kNoAccess),
          static_cast<std::uint32_t>(volume.origin.size())};
}

void append_pool_and_origins(const Listing& page, Control& reply) {
  const ListedPool pool = page.pool.value_or(ListedPool{});
  std::string texts = pool.problem.substr(0, Listing::kMaxProblemBytes);
  reply.append_to_body(PoolDetails{
      pool.used_bytes.value_or(kUnknownBytes), pool.free_bytes.value_or(kUnknownBytes),
      (page.pool ? PoolDetails::kHasPool : 0) | (pool.may_manage ? PoolDetails::kMayManage : 0),
      static_cast<std::uint32_t>(texts.size())});
  for (const ListEntry& volume : page.volumes) texts += volume.origin;
  const Bytes bytes = bytes_of_text(texts);
  reply.body.insert(reply.body.end(), bytes.begin(), bytes.end());
}

bool take_text(Bytes& bytes, std::size_t size_bytes, std::string& into) {
  if (size_bytes > bytes.size()) return false;
  into = text_of(bytes.first(size_bytes));
  bytes = bytes.subspan(size_bytes);
  return true;
}

bool take_pool(Bytes& bytes, Listing& page) {
  const auto details = take<PoolDetails>(bytes);
  if (!details) return false;
  ListedPool pool{if_known(details->used_bytes), if_known(details->free_bytes),
                  (details->flags & PoolDetails::kMayManage) != 0};
  if (!take_text(bytes, details->problem_bytes, pool.problem)) return false;
  if ((details->flags & PoolDetails::kHasPool) != 0) page.pool = std::move(pool);
  return true;
}

bool read_details(const VolumeDetails& details, Bytes& origins, ListEntry& volume) {
  volume.used_bytes = if_known(details.used_bytes);
  volume.free_bytes = if_known(details.free_bytes);
  volume.in_pool = (details.flags & VolumeDetails::kInPool) != 0;
  volume.is_snapshot = (details.flags & VolumeDetails::kSnapshot) != 0;
  volume.may_attach = (details.flags & VolumeDetails::kNoAccess) == 0;
  return take_text(origins, details.origin_bytes, volume.origin) &&
         (volume.origin.empty() || is_volume_name(volume.origin));
}

}  // namespace

bool Listing::add(ListEntry volume) {
  if (size_bytes == 0) {
    const Control so_far = reply();
    size_bytes = so_far.body.size() + so_far.text.size();
  }
  // An operator can write anything into a volume's settings.
  if (!has_details || !is_volume_name(volume.origin)) volume.origin.clear();
  const std::size_t entry_bytes = description_bytes(*this) + volume.name.size() + 1 +
                                  volume.origin.size() +
                                  (nvme_listeners.empty() ? 0 : volume.nqn.size() + 1);
  more = size_bytes + entry_bytes > (has_details ? kMaxLargeReplyBytes : kMaxControlBytes);
  if (more) return false;
  size_bytes += entry_bytes;
  volumes.push_back(std::move(volume));
  return true;
}

Control Listing::reply() const {
  Control page{.is_large = has_details};
  page.set_body(ListingHeader{static_cast<std::uint16_t>(volumes.size()),
                              static_cast<std::uint16_t>(description_bytes(*this)),
                              more ? 1U : 0U});
  for (const ListEntry& volume : volumes) {
    page.append_to_body(volume.descriptor);
    if (has_details) page.append_to_body(details_of(volume));
    page.text += volume.name + '/';
  }
  if (has_details) append_pool_and_origins(*this, page);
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
  const std::size_t entry_bytes = head->descriptor_bytes;
  Listing page{.more = head->more != 0,
               .has_details = entry_bytes >= sizeof(VolumeDescriptor) + sizeof(VolumeDetails)};
  Bytes rest = body.subspan(head->count * entry_bytes);
  if (page.has_details && !take_pool(rest, page)) return malformed();
  std::string_view names = reply.text;
  for (std::size_t i = 0; i < head->count; ++i) {
    Bytes entry = body.subspan(i * entry_bytes, entry_bytes);
    const VolumeDescriptor descriptor = *take<VolumeDescriptor>(entry);
    const std::string_view name = names.substr(0, names.find('/'));
    if (name.size() == names.size() || !is_volume_name(name) || name <= after) return malformed();
    FARBLOCK_TRY(check(descriptor));
    page.volumes.push_back({std::string(name), descriptor});
    const auto details = take<VolumeDetails>(entry);
    if (details && !read_details(*details, rest, page.volumes.back())) return malformed();
    names.remove_prefix(name.size() + 1);
    after = name;
  }
  if (!parse_nvme_text(names, page)) return malformed();
  return page;
}

}  // namespace farblock::protocol
