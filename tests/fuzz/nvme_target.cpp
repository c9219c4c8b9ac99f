// NVMe/TCP: two hostile hosts against a whole target, threads and all, on a loopback port.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <map>

#include "fuzz/checked_volume.h"
#include "fuzz/nvme_pdus.h"
#include "os/fd.h"
#include "protocol/nvme/connect.h"
#include "protocol/nvme/nvm_command.h"
#include "target/nvmf/address.h"
#include "target/target.h"

namespace farblock::fuzz {
namespace {

const auto kNvmeVolumes =
    std::to_array<volume::Info>({{.is_ram = true},
                                 {},
                                 {.block_size_bytes = 4096, .io_outlives_process = true},
                                 {.shared = true},
                                 {.read_only = true, .is_ram = true}});

std::string nqn_of_volume(std::size_t index) {
  return fmt::format("nqn.2026-01.org.example:{}", index);
}

std::unique_ptr<target::Target> start_nvme_target() {
  target::Settings settings;
  settings.listen = {"nvme+tcp://127.0.0.1:0"};
  for (std::size_t i = 0; i < kNvmeVolumes.size(); ++i) {
    const std::string name = std::to_string(i);
    settings.volumes.push_back({name, std::make_shared<CheckedVolume>(kNvmeVolumes[i], i + 1)});
    settings.access.nvme[name].nqn = nqn_of_volume(i);
  }
  settings.log = checked_log;
  return must(target::Target::start(settings));
}

// One connection. After a damaged PDU, the target may rightly wait for more bytes, so only the
// commands before it are waited for.
class TcpQueue {
 public:
  TcpQueue(Input& input, const os::IpAddress& address)
      : input_(input), writer_(input), socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const int on = 1;
    const linger reset{1, 0};  // Or closed connections would use up the ports.
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
    require(connect(socket_.get(), address.get(), address.size()) == 0, "the target listens");
    send(writer_.init_request());
  }

  void submit(NvmeCommand made) {
    made.command.id = ++last_id_;
    const bool in_capsule = made.data.size() <= nvme::kMaxInCapsuleBytes && !input_.flip();
    send(writer_.capsule(made.command, in_capsule ? made.data : Bytes()));
    unanswered_[last_id_] = std::move(made);
  }

  /// Returns the result of the last command, if that succeeds. If the target `may_delay` its answer
  /// and does so, the connection is given up.
  std::optional<std::uint64_t> await(bool may_delay = false) {
    may_delay_ = may_delay;
    const auto waits = [this] {
      return std::ranges::any_of(unanswered_, [](const auto& each) {
        return each.second.command.opcode != nvme_admin_async_event;
      });
    };
    result_.reset();
    while (!ended_ && waits() && !writer_.has_damaged()) receive();
    return result_;
  }

  bool may_write = true;

 private:
  void send(const Buffer& pdu) {
    ended_ |= ::send(socket_.get(), pdu.data(), pdu.size(), MSG_NOSIGNAL) < 0;
  }

  bool read_exactly(std::span<std::byte> rest) {
    while (!rest.empty() && !ended_) {
      pollfd readable{socket_.get(), POLLIN, 0};
      const bool is_silent = poll(&readable, 1, may_delay_ ? 10 : 300'000) == 0;
      require(!is_silent || may_delay_, "the target answers or hangs up");
      const ssize_t size_bytes = recv(socket_.get(), rest.data(), rest.size(), MSG_DONTWAIT);
      // libFuzzer's timer interrupts system calls.
      ended_ = is_silent || size_bytes == 0 || (size_bytes < 0 && errno != EAGAIN);
      rest = rest.subspan(std::max<ssize_t>(size_bytes, 0));
    }
    return !ended_;
  }

  void receive() {
    using nvme::tcp::PduType;
    nvme::tcp::DataPdu header;  // No PDU is shorter.
    if (!read_exactly(std::as_writable_bytes(std::span(&header, 1)))) return;
    require(header.common.pdu_bytes >= sizeof(header) && header.common.pdu_bytes < 5 * kMiB,
            "the target's PDU has a valid length");
    Buffer rest(header.common.pdu_bytes - sizeof(header));
    if (!read_exactly(rest)) return;
    if (header.common.type == PduType::kReadyToTransfer) return send_data(header);
    if (header.common.type == PduType::kResponse) {
      return complete(std::bit_cast<nvme::tcp::ResponsePdu>(header).completion);
    }
    if (header.common.type != PduType::kControllerData) return;
    require(within(header.offset_bytes, header.length_bytes,
                   command_of(header.command_id).command.sgl.length_bytes()),
            "data fits the host's buffer");
    if ((header.common.flags & nvme::tcp::kSuccess) != 0)
      complete({.command_id = header.command_id});
  }

  NvmeCommand& command_of(std::uint16_t id) {
    require(unanswered_.contains(id), "a command is answered only once");
    return unanswered_[id];
  }

  void send_data(const nvme::tcp::DataPdu& asked) {
    NvmeCommand& made = command_of(asked.command_id);
    require(within(asked.offset_bytes, asked.length_bytes, made.command.sgl.length_bytes()) &&
                asked.length_bytes <= nvme::kMaxTransferBytes,
            "the target asks only for data that the command has");
    made.data.resize(asked.length_bytes);
    send(writer_.data(asked.command_id, asked.tag, asked.offset_bytes, made.data, true));
    reach("transferred");
  }

  void complete(const nvme::Completion& completion) {
    const std::uint8_t opcode = command_of(completion.command_id).command.opcode;
    unanswered_.erase(completion.command_id);
    if (completion.status() != nvme::Status::kSuccess) return reach("failed");
    if (completion.command_id == last_id_) result_ = completion.result;
    if (completion.queue_id == 0) return;
    if (opcode == nvme_cmd_read) reach("read");
    if (opcode == nvme_cmd_write) reach("written");
    require(may_write || (opcode != nvme_cmd_write && opcode != nvme_cmd_write_zeroes),
            "a read-only volume is not written");
  }

  Input& input_;
  PduWriter writer_;
  os::Fd socket_;
  bool ended_ = false;
  bool may_delay_ = false;
  std::uint16_t last_id_ = 0;
  std::map<std::uint16_t, NvmeCommand> unanswered_;
  std::optional<std::uint64_t> result_;
};

// One controller at a time.
class TcpHost {
 public:
  /// `claimed` has the volumes that any host has connected to.
  TcpHost(Input& input, const os::IpAddress& address, std::set<std::size_t>& claimed)
      : input_(input), address_(address), claimed_(claimed) {}

  void step() {
    switch (admin_ ? input_.below(16) : 0) {
      case 0: open_controller(); [[fallthrough]];
      case 1: return open_queue();
      case 2:
      case 3: admin_->submit(admin_command(input_)); [[fallthrough]];
      case 4:
      case 5:
      case 6: return await();
      default: {
        const std::uint32_t block_size_bytes = kNvmeVolumes[volume_].block_size_bytes;
        return io_->submit(io_command(input_, CheckedVolume::kBytes, block_size_bytes));
      }
    }
  }

  void await() {
    if (admin_) admin_->await();
    if (io_) io_->await();
  }

 private:
  void open_controller() {
    volume_ = input_.below(kNvmeVolumes.size());
    name_ = input_.flip() ? "nqn.2026-01.org.example:a" : "nqn.2026-01.org.example:b";
    admin_.emplace(input_, address_);
    admin_->submit(connect_command(input_, nqn_of_volume(volume_), name_, 0,
                                   nvme::ConnectData::kAnyController));
    // It may have to wait for an earlier claim to lapse.
    controller_id_ = admin_->await(!claimed_.insert(volume_).second).value_or(0);
    admin_->submit(set_configuration(kNvmeEnable));
    admin_->submit(nvme_command(nvme_admin_identify, 1, {}, NVME_IDENTIFY_DATA_SIZE));
    admin_->await();
    queue_id_ = 0;
  }

  void open_queue() {
    io_.emplace(input_, address_);
    const NvmeCommand connect =
        connect_command(input_, nqn_of_volume(volume_), name_, ++queue_id_, controller_id_);
    const auto names = nvme::parse_connect(connect.command, connect.data);
    io_->may_write = !names || names->subsystem_nqn != nqn_of_volume(kNvmeVolumes.size() - 1);
    io_->submit(connect);
    io_->await();
  }

  Input& input_;
  const os::IpAddress address_;
  std::set<std::size_t>& claimed_;
  std::size_t volume_ = 0;
  std::string name_;
  std::uint16_t controller_id_ = 0;
  std::uint16_t queue_id_ = 0;
  std::optional<TcpQueue> admin_;
  std::optional<TcpQueue> io_;
};

}  // namespace

void fuzz_nvme(Input& input) {
  const auto target = start_nvme_target();
  {
    const auto listener = must(target::nvmf::Address::parse(target->addresses().front()));
    const os::IpAddress address = must(os::parse_ip(listener.host, listener.port));
    std::set<std::size_t> claimed;
    std::array<TcpHost, 2> hosts{{{input, address, claimed}, {input, address, claimed}}};
    while (!input.empty()) hosts[input.below(4) / 3].step();
    for (TcpHost& host : hosts) host.await();
  }
  must(target->stop(std::chrono::minutes(5)));
}

}  // namespace farblock::fuzz
