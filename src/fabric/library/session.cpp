// Sessions: one Handler that hands each event to the user's function for it.
#include <algorithm>
#include <atomic>
#include <mutex>

#include "farblock/fabric_session.h"
#include "os/error.h"
#include "os/process/exiting.h"
#include "os/process/misuse.h"
#include "os/thread/thread.h"

namespace farblock::fabric {
namespace detail {

class SessionState final : public Handler {
 public:
  static Result<std::unique_ptr<SessionState>> create(const Domain& domain,
                                                      const SessionOptions& options) {
    if (options.peers == 0) {
      return fail(Errc::kInvalidArgument, "a session needs `peers` of at least 1");
    }
    if (options.cpu) FARBLOCK_TRY(os::check_cpu(*options.cpu));
    auto worker = Worker::create(domain);
    FARBLOCK_TRY(worker);
    return std::make_unique<SessionState>(std::move(*worker), options);
  }

  SessionState(std::unique_ptr<Worker> worker, const SessionOptions& options)
      : options_(options), worker_(std::move(worker)) {}

  ~SessionState() override {
    if (is_own_thread()) {
      os::misuse("a Session", "was destroyed from one of its own handlers");
    }
    stop();
    if (thread_.joinable()) thread_.join();
  }

  Result<> listen(std::string_view where, const EndpointOptions& endpoint) {
    accept_options_ = endpoint;
    accept_data_.assign(endpoint.private_data.begin(), endpoint.private_data.end());
    ListenOptions options{.on_request = [this](Request request) { answer(request); },
                          .keys = options_.keys};
    FARBLOCK_TRY(assign(
        listener_, where.empty() ? worker_->listen(options) : worker_->listen(where, options)));
    address_ = listener_->address();
    return {};
  }

  Result<Endpoint*> connect(std::string_view where, ConnectOptions options) {
    const std::span<const std::byte> data = options.endpoint.private_data;
    Handshake handshake{where, options.client_id, {}, {data.begin(), data.end()}};
    if (handlers.before_connect) FARBLOCK_TRY(handlers.before_connect(handshake));
    options.endpoint.private_data = handshake.private_data;
    auto channel = worker_->connect(where, *this, options);
    if (channel) members_.push_back({*channel, false});
    return channel;
  }

  Result<> run() {
    if (inherited()) return fail(os::inherited_error("Session"));
    FARBLOCK_TRY(mark_running());
    return poll_until_done();
  }

  Result<> start() {
    if (inherited()) return fail(os::inherited_error("Session"));
    if (thread_.joinable()) {
      return fail(Errc::kBusy, "the session has a thread already: join() it first");
    }
    FARBLOCK_TRY(mark_running());
    auto thread = os::start_thread("fb-session", [this] {
      outcome_ = options_.cpu ? os::pin_this_thread(*options_.cpu) : Result<>();
      if (outcome_) {
        outcome_ = poll_until_done();
      } else {
        running_ = false;
      }
    });
    if (!thread) running_ = false;
    return assign(thread_, std::move(thread));
  }

  Result<> join() {
    if (inherited()) return fail(os::inherited_error("Session"));
    if (!thread_.joinable() || is_own_thread()) {
      return fail(Errc::kInvalidArgument, "join() is for the thread that called start()");
    }
    thread_.join();
    return outcome_;
  }

  void stop() {
    if (inherited()) return;
    // The run can end at once, and its thread destroy the session, which then waits here.
    const std::lock_guard lock(stop_mutex_);
    stopping_ = true;
    worker_->post([] {});
  }

  void close() {
    worker_->post([this] {
      listener_.reset();
      for (const Member& member : members_) member.channel->close();
    });
  }

  [[nodiscard]] Worker& worker() const { return *worker_; }
  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] std::span<Endpoint* const> channels() const { return connected_; }

  [[nodiscard]] bool inherited() const { return process_.inherited(); }

  [[nodiscard]] bool is_own_thread() const {
    return thread_.get_id() == std::this_thread::get_id();
  }

  [[nodiscard]] std::string description() {
    std::string text = fmt::format("{} session {}", address_.empty() ? "client" : "server", id);
    if (!options_.name.empty()) text += fmt::format(" '{}'", printable(options_.name));
    if (inherited()) return text + " of the parent process";
    const std::lock_guard lock(summary_mutex_);
    return fmt::format("{} on {}, {}", text,
                       address_.empty() ? worker_->domain().scheme() : address_, summary_);
  }

  const std::uint64_t id = ++sessions_so_far;
  SessionHandlers handlers;

 private:
  static constexpr std::size_t kPeersInSummary = 4;
  static inline std::atomic<std::uint64_t> sessions_so_far{0};

  struct Member {
    Endpoint* channel;
    bool connected;
  };

  Result<> mark_running() {
    if (running_.exchange(true)) return fail(Errc::kBusy, "the session is running already");
    return {};
  }

  Result<> poll_until_done() {
    try {
      worker_->poll();  // A posted task may begin the first channel.
      while (!stopping_.load(std::memory_order_relaxed) && (listener_ || !members_.empty())) {
        worker_->wait(std::chrono::hours(1));
      }
    } catch (...) {  // A handler's. The session can be run again.
      stopping_ = false;
      running_ = false;
      throw;
    }
    Result<> outcome = std::exchange(first_failure_, {});
    stopping_ = false;
    running_ = false;
    return outcome;
  }

  void answer(Request& request) {
    Handshake handshake{request.peer_address(), request.client_id(), request.private_data(),
                        accept_data_, request.key_name()};
    if (handlers.before_connect) {
      if (const Result<> answer = handlers.before_connect(handshake); !answer) {
        return request.reject(answer.error().message, answer.error().code);
      }
    }
    accept_options_.private_data = handshake.private_data;
    const auto channel = request.accept(*this, accept_options_);
    if (!channel) return request.reject(channel.error().message, channel.error().code);
    members_.push_back({*channel, false});
  }

  std::vector<Member>::iterator find(const Endpoint& channel) {
    return std::ranges::find(members_, &channel, &Member::channel);
  }

  void list_connected() {
    connected_.clear();
    for (const Member& member : members_) {
      if (member.connected) connected_.push_back(member.channel);
    }
    const std::size_t count = connected_.size();
    const std::lock_guard lock(summary_mutex_);
    summary_ = fmt::format("{} channel{}", count, count == 1 ? "" : "s");
    for (std::size_t i = 0; i < std::min(count, kPeersInSummary); ++i) {
      summary_ += (i == 0 ? ": " : ", ") + connected_[i]->peer_address();
    }
    if (count > kPeersInSummary) summary_ += ", ...";
  }

  void on_connected(Endpoint& channel) override {
    find(channel)->connected = true;
    list_connected();
    if (handlers.after_connect) handlers.after_connect(channel);
    if (established_ || connected_.size() < options_.peers) return;
    established_ = true;
    if (handlers.established) handlers.established(connected_);
  }

  [[nodiscard]] const std::function<void(const Event&)>& handler_of(const Completion& done) const {
    if (done.status != Errc::kOk) return handlers.operation_failed;
    switch (done.operation) {
      case Operation::kSend: return handlers.send_done;
      case Operation::kReceive: return handlers.message_received;
      case Operation::kRead: return handlers.read_done;
      case Operation::kFlush: return handlers.flush_done;
      case Operation::kCompareSwap:
      case Operation::kFetchAdd: return handlers.atomic_done;
      case Operation::kWrite:
      case Operation::kAtomicWrite: break;
    }
    return handlers.write_done;
  }

  void on_completion(Endpoint& channel, const Completion& done) override {
    if (const auto& handler = handler_of(done)) {
      handler({channel, done.operation, done.status, done.context, done.size_bytes, done.tag, 0,
               done.old_value});
    }
  }

  void on_message(Endpoint& channel, Message& message) override {
    if (handlers.active_message) handlers.active_message(channel, message);
  }

  void on_immediate(Endpoint& channel, std::uint32_t immediate, std::size_t size_bytes) override {
    if (!handlers.immediate_received) return;
    handlers.immediate_received(
        {channel, Operation::kWrite, Errc::kOk, 0, size_bytes, 0, immediate});
  }

  void on_error(Endpoint& channel, const Error& error) override {
    find(channel)->connected = false;
    list_connected();
    if (handlers.error) {
      handlers.error(channel, error);
    } else if (address_.empty() && first_failure_) {
      first_failure_ = fail(error);
    }
  }

  void on_closed(Endpoint& channel) override {
    members_.erase(find(channel));
    list_connected();
    if (handlers.disconnected) handlers.disconnected(channel);
  }

  os::ProcessMark process_;
  SessionOptions options_;
  std::unique_ptr<Worker> worker_;
  std::optional<Listener> listener_;
  std::string address_;  // Empty on a client.
  EndpointOptions accept_options_;
  std::vector<std::byte> accept_data_;
  std::vector<Member> members_;
  std::vector<Endpoint*> connected_;
  std::mutex summary_mutex_;
  std::string summary_ = "0 channels";  // Describes connected_, for other threads.
  bool established_ = false;
  Result<> first_failure_;
  Result<> outcome_;  // The result of thread_.
  std::atomic<bool> running_{false};
  std::atomic<bool> stopping_{false};
  std::mutex stop_mutex_;
  std::jthread thread_;
};

}  // namespace detail

Session::Session(std::unique_ptr<detail::SessionState> made) : state_(std::move(made)) {}
Session::Session(Session&&) noexcept = default;

Session& Session::operator=(Session&& other) noexcept {
  return os::move_assign(*this, other, &Session::state_);
}

Session::~Session() {
  os::leave_if_inherited(state_);
  // A handler has called exit(), and this is a static object.
  if (state_ && os::thread_is_exiting() && state_->is_own_thread()) {
    os::keep_for_ever(state_.release());
  }
}

detail::SessionState& Session::state() const { return os::not_moved_from(state_, "a Session"); }

SessionHandlers& Session::handlers() const { return state().handlers; }
Result<> Session::run() { return state().run(); }
Result<> Session::start() { return state().start(); }
Result<> Session::join() { return state().join(); }
void Session::stop() { state().stop(); }
void Session::close() { state().close(); }
void Session::post(std::function<void()> task) { state().worker().post(std::move(task)); }
std::span<Endpoint* const> Session::channels() const { return state().channels(); }
Worker& Session::worker() const { return state().worker(); }
std::uint64_t Session::id() const { return state().id; }
std::string Session::description() const { return state().description(); }

ServerSession::ServerSession(std::unique_ptr<detail::SessionState> made)
    : Session(std::move(made)) {}

Result<ServerSession> ServerSession::listen(const Domain& domain, std::string_view address,
                                            const EndpointOptions& endpoint,
                                            const SessionOptions& options) {
  auto made = detail::SessionState::create(domain, options);
  FARBLOCK_TRY(made);
  FARBLOCK_TRY((*made)->listen(address, endpoint));
  return ServerSession(std::move(*made));
}

const std::string& ServerSession::address() const { return state().address(); }

ClientSession::ClientSession(std::unique_ptr<detail::SessionState> made)
    : Session(std::move(made)) {}

Result<ClientSession> ClientSession::create(const Domain& domain, const SessionOptions& options) {
  auto made = detail::SessionState::create(domain, options);
  FARBLOCK_TRY(made);
  return ClientSession(std::move(*made));
}

Result<Endpoint*> ClientSession::connect(std::string_view address, const ConnectOptions& options) {
  return state().connect(address, options);
}

}  // namespace farblock::fabric
