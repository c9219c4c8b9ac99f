// A pool's commands and listings, into the control plane, with no thread and no socket. The pool is
// a stand-in that answers late. The replies, whole and damaged, go through the client's parsers.
#include <algorithm>
#include <deque>
#include <map>

#include "fuzz/checked_volume.h"
#include "fuzz/targets.h"
#include "os/error.h"
#include "protocol/native/pool.h"
#include "target/control_plane.h"
#include "target/pool/commands.h"

namespace farblock::fuzz {
namespace {

constexpr std::array kPoolStepNames = {"a", "b", "absent", ""};  // The first two are served.

class PoolWorld final : private target::ControlPlane::Effects, private target::PoolCommands {
 public:
  explicit PoolWorld(Input& input) : input_(input), control_({.log = checked_log}, 1, *this) {
    for (const char* name : std::span(kPoolStepNames).first(2)) {
      auto volume = std::make_shared<CheckedVolume>(volume::Info{}, ++last_number_);
      control_.volumes.add(must(exports::ExportedVolume::create({name, volume})), now_);
    }
    if (input_.rarely()) return;
    control_.handler.serve_pool(*this, [this](auto event) {
      later_.emplace_back([this, apply = std::move(event)] { apply(control_); });
    });
  }

  void step() {
    const std::uint64_t number = input_.below(2);
    switch (input_.below(8)) {
      case 0:
      case 1:
      case 2: ask(number, command()); break;
      case 3: ask(number, list_request()); break;
      case 4: advance_a_command(input_.flip()); break;
      case 5: pass_time(); break;
      case 6: disconnect(number); break;
      default: settle();
    }
    control_.advance(now_);
  }

  void finish() {
    while (!running_.empty()) advance_a_command(true);
    settle();
    for (const auto& [number, client] : clients_) {
      require(client.unanswered.empty(), "each request is answered");
    }
  }

 private:
  struct Client {
    exports::ConnectionId id;
    std::map<std::uint32_t, protocol::Step> unanswered;
  };

  std::string name() {
    return input_.rarely() ? std::string(text_of(input_.bytes(input_.below(300))))
                           : input_.among(kPoolStepNames);
  }

  protocol::Control command() {
    using protocol::Step;
    protocol::PoolRequest request{
        .step = input_.one_of({Step::kCreate, Step::kSnapshot, Step::kDelete})};
    request.name = name();
    request.source = name();
    request.size_bytes = input_.usually(4096);
    request.limits.iops = input_.usually(0);
    request.force = input_.flip();
    for (auto* list : {&request.readers, &request.writers, &request.hosts}) {
      if (input_.below(4) == 3) list->push_back(name());
    }
    auto message = request.encode();
    if (!message) {
      require_clean(message.error().message);
      return {.step = request.step, .text = request.name};
    }
    require(must(protocol::PoolRequest::parse(*message)) == request, "a request parses as sent");
    return damaged(std::move(*message));
  }

  protocol::Control list_request() {
    protocol::Control request{.step = protocol::Step::kList, .text = name()};
    request.set_body(protocol::ListRequest{static_cast<std::uint32_t>(input_.below(16)), 0});
    return damaged(std::move(request));
  }

  protocol::Control damaged(protocol::Control message) {
    message.body = input_.usually(std::move(message.body));
    const Bytes text = bytes_of_text(message.text);
    message.text = text_of(input_.usually(Buffer(text.begin(), text.end())));
    return message;
  }

  void ask(std::uint64_t number, protocol::Control request) {
    if (!clients_.contains(number)) {
      clients_[number].id = {0, ++last_number_};
      control_.handler.on_connected(clients_[number].id, {"a peer"}, {});
    }
    request.sequence = ++last_number_;
    clients_[number].unanswered[request.sequence] = request.step;
    control_.handler.on_request(clients_[number].id, request);
  }

  void disconnect(std::uint64_t number) {
    const auto client = clients_.extract(number);
    if (!client.empty()) control_.handler.on_disconnected(client.mapped().id, "it has left");
  }

  void pass_time() {
    control_.advance(now_);
    now_ += std::chrono::hours(1);
    control_.advance(now_);
    if (!running_.empty() && !clients_.empty()) reach("waited");
  }

  void advance_a_command(bool ends) {
    if (running_.empty()) return;
    if (!ends) return running_.front().progress(input_.usually(1), 2);
    const Callbacks callbacks = std::move(running_.front());
    running_.pop_front();
    if (input_.rarely()) return callbacks.done(fail(Errc::kBusy, "it exists already"));
    callbacks.done(target::PoolReply{input_.flip()});
  }

  void settle() {
    while (!later_.empty()) {
      const Completion event = std::move(later_.front());
      later_.pop_front();
      event();
      control_.advance(now_);
    }
  }

  auto client_at(exports::ConnectionId id) {
    const auto found =
        std::ranges::find_if(clients_, [&](const auto& each) { return each.second.id == id; });
    require(found != clients_.end(), "nothing is sent to a client that has left");
    return found;
  }

  void parse_as_a_client(const protocol::Control& reply) {
    protocol::Control changed = reply;
    input_.damage(changed.body);
    changed = damaged(std::move(changed));
    if (reply.step == protocol::Step::kList) {
      if (must(protocol::Listing::parse(reply, "")).pool) reach("listed");
      static_cast<void>(protocol::Listing::parse(changed, ""));
      return;
    }
    if (must(protocol::PoolOutcome::parse(reply)).changed) reach("changed");
    const auto outcome = protocol::PoolOutcome::parse(changed);
    if (!outcome) require_clean(outcome.error().message);
  }

  // The pool.

  void submit(target::PoolCommand command, Callbacks callbacks) override {
    require(protocol::is_volume_name(command.name), "a name is never a path");
    require(command.source.empty() || protocol::is_volume_name(command.source), "nor is a source");
    for (const auto* list : {&command.readers, &command.writers, &command.hosts}) {
      std::ranges::for_each(*list, require_clean);
    }
    running_.push_back(std::move(callbacks));
  }
  void refresh(std::string /*name*/, std::function<void()> done) override { done(); }
  [[nodiscard]] std::string problem() const override { return "it is made up"; }
  [[nodiscard]] bool is_manager(const std::string& /*key_name*/) const override { return true; }
  [[nodiscard]] std::optional<volume::PoolSpace> space() const override { return {{1, 2}}; }

  // The control plane's effects.

  void reply(exports::ConnectionId id, protocol::Control reply) override {
    Client& client = client_at(id)->second;
    if (reply.step == protocol::Step::kProgress) {
      require(!client.unanswered.empty(), "no notice follows the reply");
      return reach("notice");
    }
    const auto asked = client.unanswered.extract(reply.sequence);
    require(!asked.empty() && asked.mapped() == reply.step, "a request is answered only once");
    if (reply.status == Errc::kOk) return parse_as_a_client(reply);
    require_clean(reply.text);
    reach("refused");
  }
  void hang_up(exports::ConnectionId id) override {
    const auto client = client_at(id);
    require(client->second.unanswered.empty(), "a client is not evicted while its command runs");
    clients_.erase(client);
    reach("evicted");
  }
  void run(Job job) override { later_.push_back(job()); }
  void save(const exports::ExportedVolume& volume, const exports::VolumeState& /*state*/) override {
    later_.emplace_back([this, id = volume.id] { control_.volumes.on_saved(id, {}); });
  }
  std::uint64_t random_id() override { return ++last_number_; }
  void admit(exports::ConnectionId /*id*/, Result<exports::QueueGrant> /*grant*/) override {}
  void close_queues(std::uint64_t /*session*/) override {}
  void session_over() override {}

  Input& input_;
  TimePoint now_;
  std::uint32_t last_number_ = 0;
  std::deque<Completion> later_;
  std::deque<Callbacks> running_;
  std::map<std::uint64_t, Client> clients_;
  target::ControlPlane control_;
};

}  // namespace

void fuzz_pool(Input& input) {
  PoolWorld world(input);
  while (!input.empty()) world.step();
  world.finish();
}

}  // namespace farblock::fuzz
