// A party's operations, forgeries and checks.
#include "fuzz/party.h"

#include "fabric/core/connection.h"
#include "fabric/providers/shm/layout.h"

namespace farblock::fuzz {
namespace {

namespace wire = fabric::wire;

fabric::Slice slice_of(const Buffer& buffer) { return {buffer.data(), buffer.size()}; }

// Fields that pass the first checks of a frame of `type`.
Buffer fields_for(wire::Type type, Input& input, const fabric::RemoteRegion& own,
                  const fabric::RemoteRegion& peers, std::uint64_t size_bytes) {
  using wire::Type;
  const std::uint64_t last_bytes = peers.size_bytes - size_bytes;
  const std::uint64_t offset_bytes =
      input.usually(input.one_of<std::uint64_t>({0, last_bytes, last_bytes + 1}));
  switch (type) {
    case Type::kHello:
    case Type::kWelcome:
      return joined(wire::Greeting{wire::kMagic, wire::kVersion, 0, 1, 0, 65536, 0});
    case Type::kSend:
    case Type::kTagged:
    case Type::kActive:
      return joined(wire::Offer{size_bytes, own.key.id, own.key.secret, offset_bytes}, Le64(0));
    case Type::kPull: return joined(wire::Pull{size_bytes, input.byte() % 4U, 0});
    case Type::kAsk: return joined(wire::Ask{peers.key.id, peers.key.secret});
    case Type::kGrant: return joined(wire::Grant{own.key.id, input.usually(own.size_bytes)});
    case Type::kDeny:
    case Type::kRevoke: return joined(wire::Named{own.key.id});
    case Type::kWrite: return joined(wire::Target{peers.key.id, offset_bytes});
    case Type::kCompareSwap:
    case Type::kFetchAdd: return joined(wire::WordChange{peers.key.id, offset_bytes, 1, 0});
    default: return joined(wire::Range{peers.key.id, offset_bytes, input.usually(size_bytes)});
  }
}

}  // namespace

fabric::EndpointOptions Party::options() {
  return {.private_data = input_.bytes(input_.below(4)),
          .depth = input_.one_of({16U, 2U}),
          .unexpected_bytes = input_.one_of({256U * 1024, 0U})};
}

std::size_t Party::some_size() {
  return input_.one_of<std::size_t>({16, 0, 1, 512, 4096, 8192, 9000, 65536, Host::kLargeBytes});
}

void Party::prepare() {
  for (const fabric::Region& region : peer_.regions) {
    if (endpoint != nullptr) static_cast<void>(endpoint->prepare(region.remote()));
  }
}

void Party::post() {
  if (endpoint == nullptr) return;
  const std::uint64_t context = ++last_context_;
  buffers_[context];
  if (start(context) != Errc::kOk) buffers_.erase(context);
}

// kOk if a completion is to follow.
Errc Party::start(std::uint64_t context) {
  const std::size_t what = input_.below(16);
  const std::size_t size_bytes = some_size();
  const fabric::Post post{.context = context, .fence = input_.rarely()};
  const bool split = input_.flip();
  Buffer& buffer = buffers_[context];
  fabric::Slice whole = host.local.slice(0, size_bytes);
  if (what < 3 && input_.flip()) {
    whole = host.regions[Host::kReadOnlyShared].slice(0, size_bytes);
  } else if (what < 5) {
    buffer.resize(size_bytes);
    whole = slice_of(buffer);
  }
  std::vector slices{whole};
  if (split) {
    slices[0].size_bytes /= 2;
    slices.emplace_back(whole.data + size_bytes / 2, size_bytes - size_bytes / 2, whole.region);
  }
  const fabric::RemoteRegion region = input_.among(peer_.regions).remote();
  std::vector<fabric::BatchRange> ranges;
  const fabric::RemoteRegion second = peer_.regions[context % peer_.regions.size()].remote();
  ranges.reserve(slices.size());
  for (const fabric::Slice& slice : slices) {
    ranges.push_back({slice, ranges.empty() ? &region : &second, 0});
  }
  switch (what) {
    case 0: return endpoint->send(slices, post);
    case 1: return endpoint->send_tagged(input_.below(2), slices, post);
    case 2: return endpoint->send_active(input_.bytes(input_.below(8)), slices, post);
    case 3: return endpoint->receive(slices, context);
    case 4: {
      const std::uint64_t tag = input_.below(2);
      return endpoint->receive_tagged(tag, input_.below(2), slices, context);
    }
    case 5:
      ranges[0].offset_bytes = input_.usually(0);
      return split ? endpoint->write_batch(ranges, post)
                   : endpoint->write(slices, region, ranges[0].offset_bytes, post);
    case 6: return endpoint->write_with_immediate(slices, region, 0, 1, post);
    case 7: return endpoint->read(slices, region, input_.usually(0), post);
    case 8: ranges[0].offset_bytes = input_.usually(0); return endpoint->read_batch(ranges, post);
    case 9: {
      const std::uint64_t offset_bytes = input_.usually(0);
      if (!split) return endpoint->atomic_write(1, region, offset_bytes, post);
      return size_bytes % 16 == 0 ? endpoint->fetch_add(region, offset_bytes, 1, post)
                                  : endpoint->compare_swap(region, offset_bytes, 0, 1, post);
    }
    case 10: return endpoint->flush(post);
    case 11: static_cast<void>(endpoint->cancel_receive(context - input_.below(4))); break;
    case 12:
    case 13: borrow(region); break;
    case 14: host.renew(split ? Host::kHeap : Host::kFile); break;
    default:
      if (input_.rarely()) endpoint->close();
      if (split) host.shrink_file(size_bytes);
  }
  return Errc::kCancelled;
}

void Party::borrow(const fabric::RemoteRegion& region) {
  std::byte* const memory = endpoint->borrow(region, 0, region.size_bytes, fabric::Access::kWrite);
  if (memory == nullptr) return;
  memory[region.size_bytes - 1] = std::byte{1};
  reach(endpoint->give_back(region) == Errc::kOk ? "borrowed" : "shrunk");
}

void Party::forge() {
  static const Buffer filler(Host::kLargeBytes, std::byte{1});
  if (endpoint == nullptr) return;
  auto& connection = *static_cast<fabric::detail::Connection*>(endpoint);
  // Types come in runs that start at multiples of 16. The last run reaches memory.
  const std::size_t run = input_.one_of({0, 16, 32, 48, 48});
  const std::size_t number = run + input_.below(10);
  // No frame uses the high bits of its flags. They choose the latest types, and a batch's range.
  const std::uint8_t flags = input_.byte();
  const auto type = static_cast<wire::Type>(number + (flags >= 0x80 ? 4 : 0));
  const bool answers = type == wire::Type::kReadData || type == wire::Type::kDenied;
  const std::uint32_t range = answers ? flags / 0x20 % 4 : 0;
  const auto value = static_cast<std::uint32_t>(input_.usually(input_.below(4)));
  const wire::Prefix prefix{type, flags, 0, value + range * fabric::detail::kMaxDepth};
  const std::size_t size_bytes = some_size();
  const fabric::RemoteRegion own = input_.among(host.regions).remote();
  const fabric::RemoteRegion peers = input_.among(peer_.regions).remote();
  Buffer fields = input_.usually(fields_for(type, input_, own, peers, size_bytes));
  if (input_.rarely()) fields.resize(input_.below(fabric::kMaxFrameHeadBytes - sizeof(prefix)));
  Bytes payload = Bytes(filler).first(std::min(size_bytes, connection.chunk_bytes(true)));
  if (input_.flip()) payload = input_.bytes(input_.below(80));
  if (type == wire::Type::kGrant && input_.flip()) {
    const fabric::shm::PackedRkey key{1, static_cast<std::uint32_t>(input_.usually(0)),
                                      input_.usually(0)};
    payload = rkeys_.emplace_back(joined(key));
  }
  const fabric::Slice slice(payload.data(), payload.size());
  connection.send_frame(
      fabric::detail::kNoWork,
      {bytes_of(prefix), fields, {&slice, payload.empty() ? 0U : 1U}, payload.size()});
  host.worker->submit();
}

void Party::on_completion(fabric::Endpoint& /*endpoint*/, const fabric::Completion& completion) {
  require(buffers_.erase(completion.context) == 1, "an operation ends only once");
  if (completion.status != Errc::kOk) return;
  if (completion.operation == fabric::Operation::kReceive) reach("received");
  if (completion.operation == fabric::Operation::kRead) reach("read");
}

void Party::on_message(fabric::Endpoint& /*endpoint*/, fabric::Message& message) {
  require(connected && message.header().size() <= fabric::kMaxHeaderBytes, "a message is in order");
  if (input_.rarely()) wire_.scribble(input_);  // While the frame is being read.
  touch(message.header());
  touch(message.payload());
  if (message.payload_bytes() > Host::kLargeBytes || input_.flip()) return;
  const std::uint64_t context = ++last_context_;
  const Buffer& buffer = buffers_[context] = Buffer(message.payload_bytes());
  if (message.accept(slice_of(buffer), context) != Errc::kOk) buffers_.erase(context);
}

void Party::on_error(fabric::Endpoint& /*endpoint*/, const Error& error) {
  checked_log(LogLevel::kError, error.message);
  if (error.code == Errc::kProtocol) reach("violation");
  if (error.code == Errc::kAccessDenied && !connected) reach("turned away");
}

void Party::on_closed(fabric::Endpoint& /*endpoint*/) {
  require(buffers_.empty(), "every operation ends before its endpoint does");
  endpoint = nullptr;
}

}  // namespace farblock::fuzz
