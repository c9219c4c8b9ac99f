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

}  // namespace

bool Listing::add(ListEntry volume) {
  volumes.push_back(std::move(volume));
  std::size_t size_bytes = sizeof(ListingHeader);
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
  return page;
}

}  // namespace farblock::protocol
