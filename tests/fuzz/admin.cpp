// NVMe's control plane, with no thread and no socket: Connect, authentication and admin commands
// of several hosts, between lost connections, reloads and the passing of time.
#include <deque>
#include <map>

#include "export/flush_ledger.h"
#include "fuzz/checked_volume.h"
#include "fuzz/nvme_chap.h"
#include "protocol/nvme/connect.h"
#include "target/control_plane.h"

namespace farblock::fuzz {
namespace {

namespace nvmf = target::nvmf;
using exports::ConnectionId;

// The last of the volumes lists the first of the hosts.
constexpr std::array kAdminVolumes = {"plain", "shared", "listed"};
constexpr std::array kAdminHosts = {"nqn.2026-01.org.example:a", "nqn.2026-01.org.example:b"};
constexpr std::size_t kWriterKey = 0, kReaderKey = 1, kUnknownKey = 2;

std::string admin_nqn(std::string_view volume) {
  return fmt::format("nqn.2026-01.org.example:{}", volume);
}

const NamedKey& admin_key(std::size_t index) {
  const auto make = [](const char* name) {
    return NamedKey{name, Key::from_secret(std::array<std::byte, kKeyBytes>{std::byte(name[0])})};
  };
  static const std::array keys = {make("writer"), make("reader"), make("unknown")};
  return keys[index];
}

// Plays the workers, the background threads and the hosts.
class AdminWorld final : private target::ControlPlane::Effects, private nvmf::Control::Effects {
 public:
  explicit AdminWorld(Input& input)
      : input_(input), has_keys_(input.flip()), control_(settings(), 1, *this) {
    control_.serve_nvme(settings(), *this);
    reload(true);
    for (std::size_t index = 0; index < kAdminVolumes.size(); ++index) add_volume(index);
    control_.nvme->add_port({1, nvmf::TransportType::kTcp, address(1)});
    control_.nvme->add_port({2, nvmf::TransportType::kRdma, address(2)});
    advance();
  }

  void step() {
    if (!input_.rarely()) settle();
    if (links_.empty()) return open_controller();
    const ConnectionId id = std::prev(links_.end(), 1 + input_.below(links_.size()))->first;
    switch (input_.below(16)) {
      case 0: return open_controller();
      case 1:
      case 2: return open_queue(links_[id].names);
      case 3: return end(id);
      case 4: return change_target();
      case 5:
        if (input_.rarely()) return connect(id, input_.below(2));
        return prove_key(id);
      default:
        if (links_[id].grant && !input_.rarely()) return write(id);
        execute(id, admin_command(input_));
    }
  }

  void finish() {
    control_.sessions.stop();
    while (!links_.empty()) end(links_.begin()->first);
    advance();
    settle();
    require(control_.sessions.idle(), "no session outlasts its connections");
  }

 private:
  struct Names {
    std::string subsystem;
    std::string host;
    std::size_t key = kWriterKey;
    std::uint16_t controller_id = nvme::ConnectData::kAnyController;
  };

  struct Link {
    Names names;
    bool is_named = false;
    bool closing = false;
    std::optional<nvmf::IoGrant> grant;
    bool has_asked_to_write = false;
    std::set<std::uint16_t> unanswered;
  };

  static target::Settings settings() { return {.log = checked_log}; }
  static os::IpAddress address(int number) {
    return must(os::parse_ip(fmt::format("192.0.2.{}", number), 4420));
  }

  void advance() {
    for (int turns = 0; control_.advance(now_) <= now_; ++turns) {
      require(turns < 100, "the control thread comes to rest");
    }
  }

  void settle() {
    for (int turns = 0; !later_.empty(); ++turns) {
      require(turns < 10000, "the background work ends");
      const Completion event = std::move(later_.front());
      later_.pop_front();
      event();
      advance();
    }
  }

  // The operator.

  void reload(bool with_reader) {
    target::AccessConfig access{.insecure = true};
    if (has_keys_) access.keys = {admin_key(kWriterKey)};
    if (has_keys_ && with_reader) access.keys.push_back(admin_key(kReaderKey));
    for (const char* name : kAdminVolumes) {
      access.nvme[name].nqn = admin_nqn(name);
      if (has_keys_) access.rights[name] = {{"reader"}, {"writer"}};
    }
    access.nvme["listed"].hosts = {kAdminHosts[0]};
    control_.sessions.set_acl(access.acl());
    control_.nvme->set_access(access);
  }

  void add_volume(std::size_t index) {
    auto volume =
        std::make_shared<CheckedVolume>(volume::Info{.shared = index == 1}, ++last_number_);
    volumes_[index] = must(exports::ExportedVolume::create({kAdminVolumes[index], volume}));
    control_.volumes.add(volumes_[index], now_);
  }

  void change_target() {
    const std::size_t index = input_.below(kAdminVolumes.size());
    const std::shared_ptr<exports::ExportedVolume>& served = volumes_[index];
    const std::size_t change = input_.below(4);
    if (change == 0) {
      now_ += std::chrono::seconds(input_.one_of({1, 6, 30, 2000}));
    } else if (change == 1) {
      reload(input_.flip());
    } else if (!served) {
      add_volume(index);
    } else if (change == 2) {
      control_.volumes.remove(kAdminVolumes[index], [](auto&&...) {});
      volumes_[index].reset();
    } else if (served->volume->grow(served->volume->size_bytes() + 4096)) {
      must(served->update_size());
      control_.volumes.on_grown(served->id);
    }
    advance();
  }

  // The hosts.

  void open_controller() {
    Names names{.host = input_.among(kAdminHosts)};
    names.subsystem = input_.below(4) == 1
                          ? std::string(nvme::kDiscoveryNqn)
                          : admin_nqn(kAdminVolumes[input_.one_of({0, 0, 0, 1, 2})]);
    names.key = input_.one_of({kWriterKey, kWriterKey, kReaderKey, kUnknownKey});
    const ConnectionId id = open_link(names);
    connect(id, 0);
    if (!input_.rarely()) execute(id, set_configuration(kNvmeEnable));
    if (links_.contains(id) && !input_.flip()) open_queue(links_[id].names);
    if (input_.flip()) return;
    const std::uint32_t notices = names.subsystem == nvme::kDiscoveryNqn ? 1U << 31 : 0x900;
    execute(id, nvme_command(nvme_admin_set_features, 0, {NVME_FEAT_FID_ASYNC_EVENT, notices}));
    execute(id, nvme_command(nvme_admin_async_event, 0, {}));
  }

  void open_queue(Names names) {
    if (input_.rarely()) names.key = input_.below(3);
    if (input_.rarely()) names.host = input_.among(kAdminHosts);
    const ConnectionId id = open_link(names);
    connect(id, 1 + input_.below(3));
    if (links_.contains(id) && !input_.flip()) write(id);
  }

  ConnectionId open_link(const Names& names) {
    const ConnectionId id{0, ++last_number_};
    links_[id].names = names;
    const nvmf::Port& port = input_.among(control_.nvme->ports());
    control_.nvme->on_connected(id, {port.id, port.transport, port.address, address(9), ""});
    if (has_keys_ && names.key != kUnknownKey && input_.below(4) == 1) {
      control_.nvme->on_secured(id, {admin_key(names.key), names.host, names.subsystem});
    }
    advance();
    return id;
  }

  void connect(ConnectionId id, std::uint16_t queue_id) {
    Link& link = links_.at(id);
    const NvmeCommand made = connect_command(input_, link.names.subsystem, link.names.host,
                                             queue_id, link.names.controller_id);
    // Damage can turn it into another host.
    const auto sent = nvme::parse_connect(made.command, made.data);
    if (sent && nvme::Connect::is(made.command) && !std::exchange(link.is_named, true)) {
      link.names.host = sent->host_nqn;
    }
    const auto reply = execute(id, made);
    if (!reply) return;
    links_.at(id).names.controller_id = reply->result & 0xffff;
    if ((reply->result >> 17 & 1) != 0 && !input_.rarely()) prove_key(id);
  }

  void prove_key(ConnectionId id) {
    const Names names = links_.at(id).names;
    authenticate(input_, admin_key(names.key).key, names.host, names.subsystem,
                 [&](const NvmeCommand& made) -> std::optional<Buffer> {
                   const auto reply = execute(id, made);
                   return reply ? std::optional(reply->data) : std::nullopt;
                 });
  }

  void write(ConnectionId id) {
    Link& link = links_.at(id);
    if (link.closing || !link.grant) return;
    const exports::QueueGrant& queue = link.grant->queue;
    if (link.grant->access == nvmf::WriteAccess::kGranted) {
      queue.flushes->note_write(queue.volume->failed_syncs());
    } else if (link.grant->access == nvmf::WriteAccess::kStandby) {
      if (!std::exchange(link.has_asked_to_write, true)) control_.nvme->on_write_wanted(id);
    }
    advance();
    if (links_.contains(id) && link.has_asked_to_write && !input_.rarely()) {
      answer_takeover(link.names.controller_id);
    }
  }

  // The first request may get the notice, and the second then answers it.
  void answer_takeover(std::uint16_t controller_id) {
    const auto admin = std::ranges::find_if(links_, [&](const auto& each) {
      return !each.second.grant && each.second.names.controller_id == controller_id;
    });
    if (admin == links_.end()) return;
    const ConnectionId id = admin->first;
    execute(id, nvme_command(nvme_admin_set_features, 0, {NVME_FEAT_FID_ASYNC_EVENT, 0x900}));
    for (int i = 0; i < 2; ++i) execute(id, nvme_command(nvme_admin_async_event, 0, {}));
  }

  // Returns the reply if the command has succeeded by now.
  std::optional<nvme::Reply> execute(ConnectionId id, NvmeCommand made) {
    const auto link = links_.find(id);
    if (link == links_.end() || link->second.closing ||
        (link->second.grant && !made.command.is_fabrics())) {
      return std::nullopt;
    }
    made.command.id = ++last_command_;
    link->second.unanswered.insert(last_command_);
    last_reply_.reset();
    control_.nvme->on_command(id, made.command, made.data);
    advance();
    if (!input_.rarely()) settle();
    return links_.contains(id) ? last_reply_ : std::nullopt;
  }

  void end(ConnectionId id) {
    if (links_.erase(id) != 0) control_.nvme->on_closed(id, "it has gone");
    advance();
  }

  // The workers.

  void complete(ConnectionId id, const nvme::Command& command, nvme::Reply reply) override {
    const auto link = links_.find(id);
    if (link == links_.end()) return;
    require(link->second.unanswered.erase(command.id) == 1, "a command is answered only once");
    if (reply.status != nvme::Status::kSuccess) return reach("failed");
    require(reply.data.empty() || (reply.data.size() == command.sgl.length_bytes() &&
                                   command.direction() == nvme::Direction::kToHost),
            "data fits the host's buffer");
    if (!command.is_fabrics()) {
      const Names& names = link->second.names;
      require(!has_keys_ || names.key != kUnknownKey || names.host == kAdminHosts[0],
              "a stranger gets no controller");
      if (has_keys_ && names.host != kAdminHosts[0]) reach("proved");
      if (command.opcode == nvme_admin_async_event) reach("notice");
    }
    if (command.id == last_command_) last_reply_ = std::move(reply);
  }

  void start_io(ConnectionId id, nvmf::IoGrant grant) override {
    reach("queue");
    const nvmf::WriteAccess access = grant.access;
    links_.at(id).grant = std::move(grant);
    check_rights(links_[id], access);
  }

  void set_write_access(ConnectionId id, nvmf::WriteAccess access) override {
    const auto link = links_.find(id);
    if (link == links_.end() || link->second.closing) return;
    require(link->second.grant.has_value(), "only an I/O queue gets write access");
    reach("taken over");
    check_rights(link->second, access);
  }

  void check_rights(Link& link, nvmf::WriteAccess access) {
    link.grant.value().access = access;
    const exports::QueueGrant& queue = link.grant.value().queue;
    const bool needs_key = has_keys_ && queue.volume->name != "listed";
    require(!needs_key || link.names.key != kUnknownKey, "a stranger gets no queue");
    if (access != nvmf::WriteAccess::kGranted) return;
    require(!needs_key || link.names.key == kWriterKey, "a reader cannot write");
    for (const auto& [id, other] : links_) {
      if (!other.grant || other.grant->access != nvmf::WriteAccess::kGranted) continue;
      require(other.grant->queue.volume != queue.volume || queue.volume->name == "shared" ||
                  other.grant->queue.session == queue.session,
              "a volume has one writer");
    }
  }

  void close(ConnectionId id) override {
    const auto link = links_.find(id);
    if (link == links_.end() || std::exchange(link->second.closing, true)) return;
    later_.emplace_back([this, id] { end(id); });
  }

  void close_queues(std::uint64_t session) override {
    for (const auto& [id, link] : links_) {
      if (link.grant && link.grant->queue.session == session) close(id);
    }
  }

  // The background threads.

  void save(const exports::ExportedVolume& volume, const exports::VolumeState& /*state*/) override {
    later_.emplace_back([this, id = volume.id] { control_.volumes.on_saved(id, {}); });
  }
  void run(Job job) override {
    later_.emplace_back([work = std::move(job)]() mutable { std::exchange(work, {})()(); });
  }
  void flush(std::shared_ptr<exports::ExportedVolume> /*volume*/,
             std::function<void(Errc)> done) override {
    reach("flushed");
    later_.emplace_back([this, done] { done(input_.rarely() ? Errc::kIo : Errc::kOk); });
  }
  std::uint64_t random_id() override { return ++last_number_; }

  // Nothing here depends on these.
  void session_over() override {}
  void count_under_key(ConnectionId /*id*/, const std::string& /*key_name*/) override {}
  void count_refusal(Errc /*cause*/) override {}
  void reply(ConnectionId /*id*/, protocol::Control /*reply*/) override {}
  void hang_up(ConnectionId /*id*/) override {}
  void admit(ConnectionId /*id*/, Result<exports::QueueGrant> /*grant*/) override {}

  Input& input_;
  const bool has_keys_;
  TimePoint now_ = TimePoint() + std::chrono::hours(1);
  std::uint64_t last_number_ = 0;
  std::uint16_t last_command_ = 0;
  std::optional<nvme::Reply> last_reply_;
  std::array<std::shared_ptr<exports::ExportedVolume>, kAdminVolumes.size()> volumes_;
  std::map<ConnectionId, Link> links_;
  std::deque<Completion> later_;
  target::ControlPlane control_;
};

}  // namespace

void fuzz_admin(Input& input) {
  AdminWorld world(input);
  while (!input.empty()) world.step();
  world.finish();
}

}  // namespace farblock::fuzz
