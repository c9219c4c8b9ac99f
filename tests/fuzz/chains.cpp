// A guest's ring and descriptor chains, with the journal of a server that is killed now and then.
// Each piece of memory is a heap block of its own, so that a step past its end is seen.
#include <array>

#include "fuzz/ring_server.h"
#include "fuzz/targets.h"
#include "virtio/blk/blk.h"

namespace farblock::fuzz {
namespace {

using virtio::Descriptor;
using virtio::Ring;

constexpr std::size_t kGuestRegionBytes = 2048;
// Two that adjoin, and one just below the end of the address space.
constexpr std::array<std::uint64_t, 3> kGuestStarts = {0, kGuestRegionBytes,
                                                       UINT64_MAX - kGuestRegionBytes};

class Guest {
 public:
  explicit Guest(Input& input)
      : input_(input),
        size_(1U << input.below(6)),
        table_(Ring::table_bytes(size_)),
        available_(Ring::available_bytes(size_)),
        used_(Ring::used_bytes(size_)),
        journal_(virtio::RingJournal::words_for(size_)) {
    setup_.ring = {table_.data(), available_.data(), used_.data(), size_};
    setup_.journal = virtio::RingJournal(journal_);
    setup_.next_available = input.usually(0);
    setup_.ring.available_index().store(setup_.next_available);
    setup_.ring.used_index().store(setup_.next_available);
    setup_.resources.event_index = input.flip();
    for (std::size_t i = 0; i < regions_.size(); ++i) {
      regions_[i].resize(kGuestRegionBytes);
      must(setup_.resources.memory.add({kGuestStarts[i], i * kGuestRegionBytes, regions_[i]}));
    }
    if (input.flip()) {
      static const auto log = std::make_shared<virtio::DirtyLog>(must(os::Mapping::anonymous(64)));
      setup_.resources.log = log;
      setup_.resources.used_log_address = input.usually(0);
    }
    server_.emplace(setup_);
  }

  ~Guest() { server_->halt(); }

  void step() {
    switch (input_.below(8)) {
      case 0:
      case 1:
      case 2: offer(); [[fallthrough]];
      case 3: return server_->take();
      case 4: return server_->complete_one(input_);
      case 5: return server_->complete_all();
      case 6:
        return input_.damage(input_.one_of<std::span<std::byte>>(
            {table_, available_, used_, regions_[0], std::as_writable_bytes(std::span(journal_))}));
      default:
        if (input_.flip()) setup_.next_available = server_->halt();
        if (setup_.journal.interrupted()) reach("recovered");
        server_.emplace(setup_);
    }
  }

 private:
  // Puts `content` somewhere in guest memory, as far as it fits.
  Descriptor place(const Buffer& content, std::uint16_t flags) {
    const std::size_t index = input_.below(regions_.size());
    const std::size_t offset_bytes = 8 * input_.below(kGuestRegionBytes / 8);
    std::copy_n(content.begin(), std::min(content.size(), kGuestRegionBytes - offset_bytes),
                &regions_[index][offset_bytes]);
    return {kGuestStarts[index] + offset_bytes, static_cast<std::uint32_t>(content.size()), flags,
            0};
  }

  std::vector<Descriptor> make_request() {
    namespace blk = virtio::blk;
    const std::uint32_t type = input_.usually(input_.one_of({0, 1, 4, 8, 11, 13}));
    const Buffer header = input_.usually(joined(blk::Header{type, 0, input_.usually(0)}));
    const auto cut = header.begin() + std::min(header.size(), input_.below(32));
    std::vector chain{place({header.begin(), cut}, 0)};
    if (cut != header.end()) chain.push_back(place({cut, header.end()}, 0));
    if (type >= 11) {
      const blk::Range range{input_.usually(0), input_.usually(8), input_.usually(0)};
      chain.push_back(place(input_.usually(joined(range)), 0));
    }
    for (std::size_t count = type < 11 ? input_.below(3) : 0; count > 0; --count) {
      chain.push_back(place(Buffer(512), type == 1 ? 0 : Descriptor::kDeviceWrites));
    }
    chain.push_back(place(Buffer(1), Descriptor::kDeviceWrites));
    return chain;
  }

  // The descriptors, linked for a table of `size` in which they start at `first`.
  Buffer link(const std::vector<Descriptor>& chain, std::uint32_t first, std::uint32_t size) {
    Buffer bytes;
    for (Descriptor descriptor : chain) {
      descriptor.next = input_.usually(++first % size);
      descriptor.size_bytes = input_.usually(descriptor.size_bytes);
      const bool last = bytes.size() == (chain.size() - 1) * sizeof(Descriptor);
      if (!last) descriptor.flags = descriptor.flags | Descriptor::kNext;
      Buffer one = joined(descriptor);
      if (input_.rarely()) input_.damage(one);
      bytes.insert(bytes.end(), one.begin(), one.end());
    }
    return bytes;
  }

  void offer() {
    std::vector<Descriptor> chain = make_request();
    while (input_.flip()) chain = {place(link(chain, 0, chain.size()), Descriptor::kIndirect)};
    const std::uint32_t head = input_.below(size_);
    const Buffer bytes = link(chain, head, size_);
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      table_[(head * sizeof(Descriptor) + i) % table_.size()] = bytes[i];
    }
    const std::uint16_t position = setup_.ring.available_index().load();
    setup_.ring.available_head(position).store(input_.usually(head));
    setup_.ring.available_index().store(input_.usually(position + 1));
  }

  Input& input_;
  const std::uint32_t size_;
  Buffer table_;
  Buffer available_;
  Buffer used_;
  std::vector<std::uint64_t> journal_;
  std::array<Buffer, kGuestStarts.size()> regions_;
  virtio::RingSetup setup_;
  std::optional<RingServer> server_;
};

}  // namespace

void fuzz_chains(Input& input) {
  Guest guest(input);
  while (!input.empty()) guest.step();
}

}  // namespace farblock::fuzz
