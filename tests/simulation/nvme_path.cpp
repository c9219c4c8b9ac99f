#include "simulation/nvme_path.h"

#include <cstring>

#include "protocol/nvme/connect.h"

namespace farblock::simulation {
namespace {

// Far shorter than Linux's. The I/O timeout is the shortest, so that a host often fails over while
// the target still takes the old path for alive.
constexpr Duration kCommandTimeout = 300ms;
constexpr std::chrono::milliseconds kKeepAliveTimeout = 1s;
constexpr Duration kAdminTimeout = 2s;
constexpr Duration kMaxReconnectDelay = 500ms;

constexpr std::uint32_t kEntries = 32;
constexpr std::size_t kMaxInCapsuleBlocks = 2;
constexpr std::uint32_t kEnable = 1U << NVME_CC_EN_SHIFT;
constexpr std::uint32_t kShutDown = NVME_CC_SHN_NORMAL << NVME_CC_SHN_SHIFT;

nvme::Sgl sgl_of(std::size_t size_bytes) {
  return {0, std::uint64_t{nvme::Sgl::kTransport} << 56 | size_bytes};
}

nvme::Command property_command(std::uint8_t type, std::uint32_t offset, std::uint32_t value = 0) {
  return {.opcode = nvme::Command::kFabrics, .nsid = type, .cdw11 = offset, .cdw12 = value};
}

std::vector<std::byte> data_of_write(const Io& io) {
  std::vector<std::byte> data(io.blocks * kBlockBytes);
  for (std::size_t i = 0; i < io.blocks; ++i) {
    Model::fill(io, io.first_block + i, std::span(data).subspan(i * kBlockBytes));
  }
  return data;
}

nvme::Command command_for(const Io& io) {
  if (io.kind == block::Op::kFlush) return {.opcode = nvme_cmd_flush, .nsid = nvme::kNamespaceId};
  const bool zeroes = io.kind == block::Op::kWriteZeroes;
  const std::size_t blocks = io.blocks + (zeroes ? io.id : 0);
  return {.opcode = static_cast<std::uint8_t>(zeroes                        ? nvme_cmd_write_zeroes
                                              : io.kind == block::Op::kRead ? nvme_cmd_read
                                                                            : nvme_cmd_write),
          .nsid = nvme::kNamespaceId,
          .sgl = sgl_of(zeroes ? 0 : io.blocks * kBlockBytes),
          .cdw10 = static_cast<std::uint32_t>(io.first_block),
          .cdw12 = static_cast<std::uint32_t>(blocks - 1) | (io.force_unit_access ? 1U << 30 : 0)};
}

}  // namespace

void NvmePath::submit(Queue& queue, nvme::Command command, std::vector<std::byte> data,
                      Duration timeout, Then then, Io* io) {
  command.id = ++last_command_;
  queue.pending[command.id] = {after(world_.now(), timeout), std::move(then), io};
  send_on(host_.network, *queue.wire->host_end, queue.wire, queue.wire->capsules,
          {command, std::move(data)});
}

void NvmePath::ask(const nvme::Command& command, const Then& then) {
  submit(queues_.front(), command, {}, kAdminTimeout, [this, then](const auto& answer) {
    if (answer.completion.status() == nvme::Status::kSuccess) return then(answer);
    world_.violate("an admin command of {} failed", host_.application->name);
  });
}

void NvmePath::connect_queue() {
  const auto queue_id = static_cast<std::uint32_t>(queues_.size());
  const auto wire = std::make_shared<NvmeWire>(NvmeWire{host_.application, port_id_});
  wire->host_end = &host_.network.connect(
      host_.process, [&server = host_.server, wire] { return server.accept_nvme(wire); });
  nvmf_connect_data names{.hostid = {1}};
  names.cntlid = std::bit_cast<std::uint16_t>(
      Le16(queue_id == 0 ? nvme::ConnectData::kAnyController : controller_id_));
  std::ranges::copy(host_.subsystem_nqn, names.subsysnqn);
  std::ranges::copy(host_.nqn, names.hostnqn);
  const Bytes data = std::as_bytes(std::span(&names, 1));
  const nvme::Command connect{.opcode = nvme::Command::kFabrics,
                              .nsid = nvme_fabrics_type_connect,
                              .sgl = sgl_of(data.size()),
                              .cdw10 = queue_id << 16,
                              .cdw11 = kEntries - 1,
                              .cdw12 = static_cast<std::uint32_t>(kKeepAliveTimeout.count())};
  const auto then = [this, queue_id](const NvmeWire::Answer& answer) {
    if (const auto status = static_cast<unsigned>(answer.completion.status()); status != 0) {
      host_.was_refused |= (status & NVME_SC_DNR) != 0;
      broken_ = true;
    } else if (queue_id == 0) {
      controller_id_ = answer.completion.result & 0xffff;
      enable();
    } else {
      queue_id < io_queues_ ? connect_queue() : scan();
    }
  };
  submit(queues_.emplace_back(Queue{wire}), connect, {data.begin(), data.end()}, kAdminTimeout,
         then);
}

void NvmePath::enable() {
  io_queues_ = 1 + world_.below(2);
  const nvme::Command set_queues{
      .opcode = nvme_admin_set_features, .cdw10 = NVME_FEAT_FID_NUM_QUEUES, .cdw11 = 0x10001};
  ask(property_command(nvme_fabrics_type_property_set, NVME_REG_CC, kEnable),
      [this, set_queues](const auto&) {
        ask(set_queues, [this](const auto&) { connect_queue(); });
      });
}

void NvmePath::scan() {
  // The first path to connect is not always the first to be usable.
  TimePoint& stalled_until = queues_.front().wire->host_end->stalled_until;
  if (world_.one_in(2)) stalled_until = std::max(stalled_until, world_.now() + 3ms);
  ask({.opcode = nvme_admin_identify,
       .nsid = nvme::kNamespaceId,
       .sgl = sgl_of(sizeof(nvme_id_ns)),
       .cdw10 = NVME_IDENTIFY_CNS_NS},
      [this](const NvmeWire::Answer& answer) {
        write_protected_ = answer.data.at(offsetof(nvme_id_ns, nsattr)) != std::byte{0};
      });
  read_ana_log([this] {
    state_ = State::kLive;
    due_ = world_.now();
    world_.trace("{}'s path {} is live{}{}", host_.application->name, port_id_,
                 optimized_ ? ", optimized" : "", write_protected_ ? ", protected" : "");
    // As in Linux, I/O may begin before notices are on.
    ask({.opcode = nvme_admin_set_features,
         .cdw10 = NVME_FEAT_FID_ASYNC_EVENT,
         .cdw11 = NVME_CTRL_OAES_ANA},
        [this](const auto&) { request_event(); });
  });
}

void NvmePath::read_ana_log(const std::function<void()>& then) {
  constexpr std::uint32_t kAnaLogBytes = 48;
  constexpr std::size_t kAnaStateOffset = 32;
  ask({.opcode = nvme_admin_get_log_page,
       .sgl = sgl_of(kAnaLogBytes),
       .cdw10 = (kAnaLogBytes / 4 - 1) << 16 | NVME_LOG_LID_ANA},
      [this, then](const NvmeWire::Answer& answer) {
        optimized_ = answer.data.at(kAnaStateOffset) == std::byte{NVME_ANA_STATE_OPTIMIZED};
        then();
      });
}

void NvmePath::request_event() {
  if (!is_live()) return;
  submit(queues_.front(), {.opcode = nvme_admin_async_event}, {}, Duration::max(),
         [this](const auto&) {
           request_event();
           if (is_live()) read_ana_log([] {});
         });
}

void NvmePath::send(Io& io) {
  const bool in_capsule = io.kind == block::Op::kWrite && io.blocks <= kMaxInCapsuleBlocks;
  world_.trace("#{} goes over path {}", io.id, port_id_);
  submit(
      queues_[1 + world_.below(io_queues_)], command_for(io),
      in_capsule ? data_of_write(io) : std::vector<std::byte>(), kCommandTimeout,
      [this, &io](const NvmeWire::Answer& answer) {
        host_.on_done(io, answer.completion.status(), answer.data);
      },
      &io);
}

void NvmePath::shut_down() {
  state_ = State::kShuttingDown;
  for (; queues_.size() > 1; queues_.pop_back())
    host_.network.close(*queues_.back().wire->host_end);
  ask(property_command(nvme_fabrics_type_property_set, NVME_REG_CC, kEnable | kShutDown),
      [this](const auto&) { due_ = world_.now(); });
  due_ = TimePoint::max();
}

void NvmePath::await_shutdown() {
  due_ = TimePoint::max();
  ask(property_command(nvme_fabrics_type_property_get, NVME_REG_CSTS), [this](const auto& answer) {
    due_ = world_.now() + 1ms;
    broken_ |= NVME_CSTS_CFS(answer.completion.result) != 0;
    if (NVME_CSTS_SHST(answer.completion.result) != NVME_CSTS_SHST_CMPLT) return;
    state_ = State::kRemoved;
    broken_ = true;
  });
}

void NvmePath::take(Queue& queue, const NvmeWire::Answer& answer) {
  const auto found = queue.pending.find(answer.completion.command_id);
  if (found == queue.pending.end()) {
    return world_.violate("{} got an answer to no command", host_.application->name);
  }
  if (host_.loses_answers && answer.completion.status() != nvme::Status::kSuccess &&
      found->second.io != nullptr && world_.one_in(3)) {
    broken_ = true;
    return;
  }
  if (!answer.asks_for_data) return queue.pending.extract(found).mapped().then(answer);
  send_on(host_.network, *queue.wire->host_end, queue.wire, queue.wire->capsules,
          {{.id = found->first}, data_of_write(*found->second.io), true});
}

bool NvmePath::poll() {
  bool worked = false;
  for (std::size_t i = 0; i < queues_.size(); ++i) {  // An answer may add a queue.
    Queue& queue = queues_[i];
    for (const NvmeWire::Answer& answer : std::exchange(queue.wire->answers, {})) {
      if (!broken_) take(queue, answer);
      worked = true;
    }
    broken_ |= queue.wire->host_end->closed;
    for (const auto& [id, pending] : queue.pending) broken_ |= world_.now() > pending.deadline;
  }
  if (broken_) {
    tear_down();
    return true;
  }
  if (world_.now() < due_) return worked;
  if (state_ == State::kDown) {
    state_ = State::kConnecting;
    connect_queue();
  } else if (state_ == State::kLive) {
    due_ = world_.now() + kKeepAliveTimeout / 2;
    ask({.opcode = nvme_admin_keep_alive}, [](const auto&) {});
  } else if (state_ == State::kShuttingDown) {
    await_shutdown();
  }
  return worked;
}

void NvmePath::tear_down() {
  if (!queues_.empty()) world_.trace("{}'s path {} is down", host_.application->name, port_id_);
  for (const Queue& queue : std::exchange(queues_, {})) {
    host_.network.close(*queue.wire->host_end);
    for (const auto& [id, pending] : queue.pending) {
      if (pending.io != nullptr) host_.unsent.push_back(pending.io);
    }
  }
  host_.has_failed_shutdown |= state_ == State::kShuttingDown;
  if (state_ != State::kRemoved) state_ = State::kDown;
  due_ = world_.now() + (world_.one_in(2) ? 0ms : world_.up_to(kMaxReconnectDelay));
  broken_ = false;
}

void NvmePath::abandon() {
  constexpr Duration kMaxDelay = 20ms;
  read_ana_log([] {});  // The target must not take this for an answer to its notice.
  const TimePoint arrival = world_.now() + world_.up_to(kMaxDelay);
  for (const Queue& queue : queues_) {
    queue.wire->host_end->stalled_until = arrival;
    host_.network.close(*queue.wire->host_end, false);
  }
  queues_.front().wire->host_end->stalled_until += world_.up_to(kMaxDelay);
  tear_down();
  due_ += kMaxDelay;  // A reconnect would fence the old controller.
}

void NvmePath::stall(bool towards_target) {
  const TimePoint end = world_.outage();
  for (std::size_t i = towards_target ? 0 : 1; i < queues_.size(); ++i) {
    Socket* const socket = queues_[i].wire->host_end;
    (towards_target ? socket : socket->peer)->stalled_until = end;
  }
}

}  // namespace farblock::simulation
