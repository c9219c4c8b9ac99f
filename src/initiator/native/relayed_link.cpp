#include "initiator/native/relayed_link.h"

#include <atomic>
#include <future>

#include "initiator/address.h"
#include "initiator/native/control_connection.h"
#include "os/error.h"

namespace farblock::initiator::native {
namespace {

// What a target's messages may occupy while they wait for the strand. An honest one sends little
// but the replies to a few requests.
constexpr std::size_t kMaxRelayedBytes =
    2 * protocol::kMaxLargeReplies * protocol::kMaxLargeReplyBytes;
constexpr Duration kMaxWaitForClose = std::chrono::seconds(1);

}  // namespace

/// The control loop's half. It uses the link only in tasks of the strand, which cannot outlive it.
class RelayedLink::Relay final : private ControlLink::Events {
 public:
  Relay(RelayedLink& link, ControlWorker& worker, std::shared_ptr<Strand> strand)
      : link_(link), worker_(worker), strand_(std::move(strand)), connection_(worker.worker()) {}

  void connect(std::uint64_t attempt, const std::string& target, const Options& options) {
    attempt_ = attempt;
    connecting_ = true;
    if (const Result<> started = connection_.connect(target, options, *this); !started) {
      on_failure(started.error());
    }
  }

  void send(const protocol::Control& request) {
    if (connection_.endpoint() == nullptr) return;  // Its failure is on the way to the strand.
    if (const Result<> sent = connection_.send_numbered(request); !sent) on_failure(sent.error());
  }

  void abort() { connection_.abort(); }

  void close(const std::shared_ptr<std::promise<void>>& closed) {
    connection_.close([this, closed] {
      // Not from inside the connection's own call.
      worker_.worker().post([&worker = worker_, self = this, closed] {
        worker.release(self);
        closed->set_value();
      });
    });
  }

 private:
  template <typename Event>
  void relay(std::size_t size_bytes, Event event) {
    relayed_bytes_ += size_bytes;
    strand_->post([this, size_bytes, attempt = attempt_, report = std::move(event)] {
      relayed_bytes_ -= size_bytes;
      if (link_.attempt_ == attempt) report(link_);
    });
  }

  void relay_log() {
    if (!std::exchange(connecting_, false)) return;
    relay(0, [lines = worker_.take_log()](RelayedLink& link) {
      for (const auto& [level, line] : lines) log(link.log_, level, "{}", line);
    });
  }

  void on_connected(std::uint64_t target_features) override {
    relay_log();
    relay(0, [target_features, address = connection_.numeric_address()](RelayedLink& link) {
      link.numeric_address_ = address;
      link.events_->on_connected(target_features);
    });
  }

  void on_message(const protocol::Control& message) override {
    const std::size_t size_bytes = sizeof(message) + message.body.size() + message.text.size();
    if (relayed_bytes_ + size_bytes > kMaxRelayedBytes) {
      return on_failure({Errc::kNoResources, "the target sends faster than its messages are read"});
    }
    relay(size_bytes, [message](RelayedLink& link) { link.events_->on_message(message); });
  }

  void on_failure(const Error& error) override {
    connection_.abort();
    worker_.note_failure();
    relay_log();
    relay(0, [error](RelayedLink& link) { link.events_->on_failure(error); });
  }

  RelayedLink& link_;
  ControlWorker& worker_;
  const std::shared_ptr<Strand> strand_;
  ControlConnection connection_;
  std::uint64_t attempt_ = 0;
  bool connecting_ = false;
  std::atomic<std::size_t> relayed_bytes_{0};
};

RelayedLink::RelayedLink(std::shared_ptr<ControlWorker> worker, std::shared_ptr<Strand> strand,
                         LogCallback log)
    : worker_(std::move(worker)), log_(std::move(log)) {
  auto relay = std::make_shared<Relay>(*this, *worker_, std::move(strand));
  relay_ = relay.get();
  worker_->keep(std::move(relay));
}

RelayedLink::~RelayedLink() {
  const auto closed = std::make_shared<std::promise<void>>();
  const std::future<void> done = closed->get_future();
  worker_->worker().post([relay = relay_, closed] { relay->close(closed); });
  // If this is the worker's last link, the worker's destructor does the waiting.
  if (worker_.use_count() > 1) done.wait_for(kMaxWaitForClose);
}

Result<> RelayedLink::connect(const std::string& target, const Options& options, Events& events) {
  events_ = &events;
  worker_->worker().post([relay = relay_, attempt = ++attempt_,
                          where = resolve_target(target, folder_),
                          options] { relay->connect(attempt, where, options); });
  return {};
}

Result<std::uint32_t> RelayedLink::send(protocol::Control request) {
  request.sequence = ++sequence_;
  worker_->worker().post([relay = relay_, sent = std::move(request)] { relay->send(sent); });
  return sequence_;
}

void RelayedLink::abort() {
  ++attempt_;
  worker_->worker().post([relay = relay_] { relay->abort(); });
}

}  // namespace farblock::initiator::native
