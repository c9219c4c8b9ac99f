// The vhost-user-blk channel: a Unix socket whose clients each get a block device.
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "bridge/front_end.h"
#include "bridge/vhost/blk_device.h"
#include "os/error.h"
#include "os/socket/socket.h"

namespace farblock::bridge {
namespace {

constexpr Duration kLookAtClientEvery = std::chrono::milliseconds(500);
// QEMU answers a notice with a question, even while it waits for the answer to another.
constexpr Duration kQuietBeforeNotice = std::chrono::milliseconds(100);

ucred peer_of(const os::Fd& socket) {
  ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1)};
  socklen_t size = sizeof(peer);
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

// Firecracker does not pass the block size on, so its guests would send parts of blocks.
virtio::RequiredFeature required_for(const DiskInfo& info) {
  if (info.block_size_bytes == virtio::blk::kSectorBytes) return {};
  return {virtio::blk::kFeatureBlockSize,
          fmt::format("the volume has blocks of {} bytes, and this client ignores the block size, "
                      "as Firecracker does; serve the volume with block-size=512",
                      info.block_size_bytes)};
}

class VhostClient final : public Client {
 public:
  explicit VhostClient(os::Fd socket) : socket_(std::move(socket)) {}

  [[nodiscard]] std::string name() const override {
    const ucred peer = peer_of(socket_);
    return peer.pid == 0 ? "a process in another namespace" : fmt::format("process {}", peer.pid);
  }

  [[nodiscard]] bool gone() const override {
    pollfd watched{.fd = socket_.get(), .events = POLLRDHUP};
    return poll(&watched, 1, 0) > 0;
  }

  [[nodiscard]] std::size_t memory_slots() const override { return virtio::kMemorySlots; }

  Result<> attach(std::unique_ptr<Backing> backing, std::vector<Worker*> workers) override {
    auto epoll = os::Epoll::create();
    FARBLOCK_TRY(epoll);
    FARBLOCK_TRY(epoll->add(socket_.get(), EPOLLIN, nullptr));
    FARBLOCK_TRY(epoll->add(backing->news().fd(), EPOLLIN, nullptr));
    epoll_ = std::move(*epoll);
    virtio::RequiredFeature required = required_for(backing->info());
    device_.emplace(std::move(backing), workers);
    back_end_.emplace(socket_.get(), *device_, device_->log_sink(), std::move(required));
    return {};
  }

  [[nodiscard]] int fd() const override { return epoll_->fd(); }

  [[nodiscard]] Duration look_again_after() const override {
    return std::min(resize_untold_ ? kQuietBeforeNotice : kLookAtClientEvery,
                    device_->look_again_after());
  }

  Result<> advance() override {
    FARBLOCK_TRY(back_end_->check_memory());
    device_->advance();
    if (device_->take_resize()) resize_untold_ = true;
    if (os::wait_readable(socket_.get(), {})) {
      last_message_ = os::now();
    } else if (resize_untold_ && os::now() - last_message_ >= kQuietBeforeNotice) {
      resize_untold_ = !back_end_->announce_config_change();
    }
    return back_end_->serve();
  }

  Result<> detach() override { return device_->finish(); }

 private:
  // The device lets go of the client's memory before that is unmapped. The socket closes last, so
  // that a front end which sees it close finds its rings at rest.
  os::Fd socket_;
  std::optional<os::Epoll> epoll_;
  std::optional<virtio::BackEnd> back_end_;
  std::optional<BlkDevice> device_;
  bool resize_untold_ = false;
  TimePoint last_message_;
};

class VhostChannel final : public Channel {
 public:
  VhostChannel(os::UnixListener listener, bool is_abstract)
      : listener_(std::move(listener)), is_abstract_(is_abstract) {}

  [[nodiscard]] int fd() const override { return listener_.fd(); }

  Result<std::unique_ptr<Client>> accept() override {
    auto socket = os::accept_connection(listener_.fd());
    FARBLOCK_TRY(socket);
    if (!*socket) return nullptr;
    // An abstract socket has no mode to keep other users out.
    if (const uid_t user = peer_of(*socket).uid; is_abstract_ && user != geteuid() && user != 0) {
      return fail(Errc::kAccessDenied,
                  "refused user {}; to admit others, give the socket a path and set its mode",
                  user);
    }
    return std::make_unique<VhostClient>(std::move(*socket));
  }

 private:
  os::UnixListener listener_;
  bool is_abstract_;
};

}  // namespace

Result<std::unique_ptr<Channel>> open_vhost_channel(const std::string& socket,
                                                    const os::SocketAccess& access) {
  auto listener = os::UnixListener::open(socket, SOCK_STREAM, access);
  FARBLOCK_TRY(listener);
  return std::make_unique<VhostChannel>(std::move(*listener), socket.starts_with('@'));
}

}  // namespace farblock::bridge
