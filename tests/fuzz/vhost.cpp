// A front end's vhost-user messages and descriptors, into the real back end over a socket pair.
#include <fcntl.h>
#include <sys/socket.h>

#include <map>

#include "fuzz/ring_server.h"
#include "fuzz/shared_file.h"
#include "os/error.h"
#include "os/socket/socket.h"
#include "virtio/blk/blk.h"
#include "virtio/vhost_user/back_end.h"

namespace farblock::fuzz {
namespace {

namespace vhost = virtio::vhost;

// Serves the rings that it is given, and holds the back end to Device's contract.
class CheckedDevice final : public virtio::Device {
 public:
  explicit CheckedDevice(Input& input) : input_(input) {}

  void serve() {
    for (auto& [index, server] : rings_) server.take();
  }
  void end_rings() { rings_.clear(); }

  [[nodiscard]] std::uint64_t offered_features() const override {
    return virtio::blk::kFeatureFlush;
  }
  void set_features(std::uint64_t /*features*/) override {}
  Buffer config() override { return Buffer(sizeof(virtio::blk::Config)); }
  Result<> write_config(std::uint32_t offset_bytes, Bytes bytes, bool /*migration*/) override {
    require(within(offset_bytes, bytes.size(), config().size()), "a write is within the config");
    touch(bytes);
    return {};
  }
  void set_in_flight(std::shared_ptr<virtio::InFlightRegion> region) override {
    require(rings_.empty(), "the in-flight region does not change under a ring");
    if (region) touch(region->device_state());
    in_flight_ = std::move(region);
  }
  Result<> add_memory(const virtio::GuestRegion& region, int /*fd*/,
                      std::uint64_t /*fd_offset_bytes*/) override {
    if (input_.rarely()) return fail(Errc::kNoResources, "no room");
    require(region.slot < virtio::kMemorySlots && slots_.insert(region.slot).second,
            "a region has a slot of its own");
    touch(region.bytes);
    return {};
  }
  Result<> remove_memory(std::uint32_t slot) override {
    if (input_.rarely()) return fail(Errc::kTimedOut, "in use");
    require(rings_.empty() && slots_.erase(slot) == 1, "memory goes once, while no ring runs");
    reach("memory removed");
    return {};
  }
  Result<> start_ring(virtio::RingSetup setup) override {
    if (input_.rarely()) return fail(Errc::kNoResources, "no queue");
    const std::uint32_t index = setup.index;
    require(rings_.try_emplace(index, std::move(setup)).second, "a ring starts once");
    reach(in_flight_ ? "journal" : "ring started");
    return {};
  }
  Result<> update_ring(std::uint32_t index, virtio::RingResources resources) override {
    require(rings_.contains(index), "only a running ring is updated");
    rings_.at(index).ring.update(std::move(resources));
    reach("ring updated");
    return {};
  }
  std::uint16_t halt_ring(std::uint32_t index) override {
    require(rings_.contains(index), "only a running ring is halted");
    return rings_.extract(index).mapped().halt();
  }
  void suspend() override { require(rings_.empty(), "no ring runs in a suspended device"); }

 private:
  Input& input_;
  std::set<std::uint32_t> slots_;
  std::shared_ptr<virtio::InFlightRegion> in_flight_;
  std::map<std::uint32_t, RingServer> rings_;
};

class FrontEnd {
 public:
  using Request = vhost::Request;

  explicit FrontEnd(Input& input) : input_(input), device_(input) {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "a socket pair");
    ours_.reset(ends[0]);
    theirs_.reset(ends[1]);
    back_end_.emplace(theirs_.get(), device_, checked_log);
  }

  ~FrontEnd() { device_.end_rings(); }

  void run() {
    send(Request::kSetProtocolFeatures);
    while (connected_ && !input_.empty()) {
      step();
      device_.serve();
      connected_ = connected_ && back_end_->check_memory();
    }
  }

 private:
  static constexpr std::size_t kFileBytes = 16384;
  static constexpr std::size_t kRegionBytes = 4096;
  static constexpr std::uint32_t kRingSize = 8;

  void step() {
    ring_ = input_.usually(input_.below(2));
    switch (input_.below(8)) {
      case 0: return send(Request::kAddMemReg);
      case 1:
        for (const Request request :
             {Request::kSetVringNum, Request::kSetVringBase, Request::kSetVringAddr,
              Request::kSetVringKick, Request::kSetVringEnable}) {
          send(request);
        }
        return;
      case 2:
        if (input_.rarely()) return file().resize(input_.below(kFileBytes));
        if (input_.flip()) return static_cast<void>(back_end_->announce_config_change());
        return input_.damage(file().mapping.bytes().first(1024));
      default: return send(input_.among(kRequests));
    }
  }

  SharedFile& file() { return input_.flip() ? journal_ : memory_; }

  vhost::Region region() {
    const std::uint64_t start = kRegionBytes * input_.below(3);
    return {input_.usually(start), input_.usually(kRegionBytes), input_.usually(start),
            input_.usually(start)};
  }

  Buffer payload_of(Request request, std::vector<int>& fds) {
    switch (request) {
      case Request::kSetFeatures: return joined(input_.below(32) << 26 & ~(std::uint64_t{1} << 27));
      case Request::kSetProtocolFeatures: return joined(input_.usually(vhost::kProtocolReplyAck));
      case Request::kSetMemTable: {
        fds.assign(input_.below(4), memory_.fd.get());
        Buffer table = joined(vhost::TableHead{static_cast<std::uint32_t>(fds.size()), 0});
        for (std::size_t i = 0; i < fds.size(); ++i) vhost::append(table, bytes_of(region()));
        return table;
      }
      case Request::kAddMemReg: fds = {memory_.fd.get()}; [[fallthrough]];
      case Request::kRemMemReg: return joined(vhost::SingleRegion{0, region()});
      case Request::kSetLogBase:
        fds = {memory_.fd.get()};
        return joined(vhost::SharedArea{input_.usually(64), input_.usually(kFileBytes - 64)});
      case Request::kSetInflightFd: fds = {journal_.fd.get()}; [[fallthrough]];
      case Request::kGetInflightFd:
        return joined(vhost::InFlightArea{{input_.usually(kFileBytes), input_.usually(0)},
                                          static_cast<std::uint16_t>(input_.usually(2)),
                                          static_cast<std::uint16_t>(input_.usually(kRingSize)),
                                          0});
      case Request::kSetVringNum: return ring_state(kRingSize);
      case Request::kSetVringEnable: return ring_state(1);
      case Request::kSetVringBase:
      case Request::kGetVringBase: return ring_state(0);
      case Request::kSetVringAddr: {
        const std::uint64_t start = 512 * (ring_ % 2);
        return joined(vhost::RingAddresses{ring_, input_.byte(), input_.usually(start),
                                           input_.usually(start + 256), input_.usually(start + 128),
                                           input_.usually(0)});
      }
      case Request::kSetBackendReqFd:
      case Request::kSetVringKick:
      case Request::kSetVringCall:
      case Request::kSetVringErr: fds = {event_.fd()}; return joined(std::uint64_t{ring_});
      case Request::kGetConfig:
      case Request::kSetConfig: {
        const vhost::ConfigRange range{input_.byte() % 100U, input_.byte() % 100U, input_.byte()};
        Buffer bytes = joined(range);
        bytes.resize(bytes.size() + range.size_bytes);
        return bytes;
      }
      default: return {};
    }
  }

  Buffer ring_state(std::uint32_t value) {
    return joined(vhost::RingState{ring_, static_cast<std::uint32_t>(input_.usually(value))});
  }

  void send(Request request) {
    std::vector<int> fds;
    const Buffer payload = input_.usually(payload_of(request, fds));
    if (input_.rarely()) {
      const std::size_t count = input_.below(12);
      fds.assign(count, input_.one_of({event_.fd(), file().fd.get(), read_only_.get()}));
    }
    constexpr std::uint32_t kFlags = vhost::Header::kVersion | vhost::Header::kNeedReply;
    Buffer bytes =
        joined(vhost::Header{request, kFlags, static_cast<std::uint32_t>(payload.size())});
    if (input_.rarely()) input_.damage(bytes);
    vhost::append(bytes, payload);
    const std::size_t cut = input_.rarely() ? 1 + input_.below(bytes.size()) : bytes.size();
    deliver(Bytes(bytes).first(cut), fds);
    deliver(Bytes(bytes).subspan(cut), {});
  }

  void deliver(Bytes bytes, std::span<const int> fds) {
    if (!connected_ || bytes.empty()) return;
    connected_ = os::send_with_fds(ours_.get(), bytes, fds).has_value();
    if (const Result<> served = back_end_->serve(); !served) {
      checked_log(LogLevel::kWarning, served.error().message);
      connected_ = false;
    }
    std::array<std::byte, 512> answer;
    std::vector<os::Fd> received;
    static_cast<void>(os::receive_with_fds(ours_.get(), answer, received));
  }

  static constexpr auto kRequests = [] {
    constexpr std::array kNumbers = {1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14,
                                     15, 16, 17, 18, 21, 24, 25, 31, 32, 34, 36, 37, 38};
    std::array<Request, kNumbers.size()> requests{};
    for (std::size_t i = 0; i < requests.size(); ++i) requests[i] = Request(kNumbers[i]);
    return requests;
  }();

  Input& input_;
  SharedFile memory_{kFileBytes};
  SharedFile journal_{kFileBytes};
  const os::Fd read_only_{open("/dev/null", O_RDONLY | O_CLOEXEC)};
  const os::EventFd event_ = must(os::EventFd::create());
  os::Fd ours_;
  os::Fd theirs_;
  CheckedDevice device_;
  std::optional<virtio::BackEnd> back_end_;
  std::uint32_t ring_ = 0;  // The one that this step is about.
  bool connected_ = true;
};

}  // namespace

void fuzz_vhost(Input& input) { FrontEnd(input).run(); }

}  // namespace farblock::fuzz
