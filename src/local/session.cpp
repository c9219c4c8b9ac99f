#include "local/session.h"

#include <future>

#include "initiator/native/control_session.h"
#include "local/io_queue.h"
#include "os/error.h"
#include "os/memory/mapping.h"

namespace farblock::local {
namespace {

/// Hands the steps to the router, and posts the replies to the session's strand.
class RouterLink final : public initiator::native::ControlLink {
 public:
  RouterLink(Router& router, std::shared_ptr<initiator::Strand> strand)
      : router_(router), strand_(std::move(strand)) {}

  Result<> connect(const std::string& /*target*/, const Options& options, Events& events) override {
    id_ = router_.connect([this, &events, strand = strand_](auto id, auto message) {
      strand->post([this, &events, id, message] {
        if (id_ == id) message ? events.on_message(*message) : events.on_failure(message.error());
      });
    });
    strand_->post([this, &events, id = id_, features = options.features] {
      if (id_ == id) events.on_connected(features);
    });
    return {};
  }

  Result<std::uint32_t> send(protocol::Control request) override {
    request.sequence = ++sequence_;
    router_.send(*id_, std::move(request));
    return sequence_;
  }

  void abort() override {
    if (id_) router_.disconnect(*std::exchange(id_, std::nullopt));
  }

 private:
  Router& router_;
  const std::shared_ptr<initiator::Strand> strand_;
  std::optional<Router::ConnectionId> id_;
  std::uint32_t sequence_ = 0;
};

/// Requests use the memory by its address, so there is nothing to register.
struct UnregisteredMemory final : initiator::Memory {
  Result<> release() override { return {}; }

  os::Mapping owned;
};

/// Has a worker run one flush for another thread, which waits.
class BlockingFlush final : private os::Poller {
 public:
  explicit BlockingFlush(Queue queue) : queue_(std::move(queue)) {}

  Result<Errc> run(os::LoopThread& thread) {
    auto status = status_.get_future();
    Result<> joined;
    thread.call([&] {
      joined = initiator::join_loop(queue_, thread.loop(), *this);
      if (joined) static_cast<void>(queue_.flush(0));  // An empty queue has room.
    });
    FARBLOCK_TRY(joined);
    status.wait();
    thread.call([&] {
      initiator::leave_loop(queue_, thread.loop());
      thread.loop().forget(*this);
    });
    return status.get();
  }

 private:
  bool poll() override {
    queue_.submit();
    IoCompletion done{};
    if (queue_.poll({&done, 1}) == 0) return false;
    status_.set_value(done.status);
    return true;
  }
  bool arm() override { return queue_.arm(); }

  Queue queue_;
  std::promise<Errc> status_;
};

class Session final : public initiator::native::ControlSession,
                      public std::enable_shared_from_this<Session> {
 public:
  Session(initiator::SessionConfig config, const initiator::ControlContext& context, Router& router,
          int client_socket)
      : ControlSession(std::move(config), context,
                       std::make_unique<RouterLink>(router, context.strand())),
        router_(router),
        client_socket_(client_socket) {}

  Result<std::unique_ptr<initiator::QueueBackend>> open_queue(std::uint32_t depth) override {
    return std::make_unique<IoQueue>(
        IoQueue::Context{shared_from_this(), config_.disk, state_, flush_tracker_, router_.workers,
                         client_socket_},
        depth);
  }

  Result<std::shared_ptr<initiator::Memory>> allocate(std::size_t size_bytes) override {
    auto memory = std::make_shared<UnregisteredMemory>();
    FARBLOCK_TRY(assign(memory->owned, os::Mapping::anonymous(size_bytes)));
    memory->bytes = memory->owned.bytes();
    return memory;
  }

  Result<std::shared_ptr<initiator::Memory>> register_memory(
      std::span<std::byte> bytes, fabric::RegionOptions /*options*/) override {
    auto memory = std::make_shared<UnregisteredMemory>();
    memory->bytes = bytes;
    return memory;
  }

 private:
  Result<> flush() override {
    auto queue = initiator::Internals::open_queue(*this, 1, config_.disk.writable);
    FARBLOCK_TRY(queue);
    const auto status = BlockingFlush(std::move(*queue)).run(router_.workers.front()->thread());
    FARBLOCK_TRY(status);
    if (*status == Errc::kOk) return {};
    const std::string cause = explain(*status);
    return fail(*status, "cannot flush: {}", cause.empty() ? describe(*status) : cause);
  }

  Router& router_;
  const int client_socket_;
};

}  // namespace

Result<std::shared_ptr<initiator::Session>> start_session(
    Router& router, Source source, const DiskOptions& options,
    initiator::SessionOptions session_options) {
  auto config = initiator::complete_session_config(
      {{std::string(initiator::kLocalScheme), std::move(source.shown), std::move(source.volume)}},
      options, std::move(session_options));
  FARBLOCK_TRY(config);
  const auto context = initiator::native::make_control_context(*config);
  FARBLOCK_TRY(context);
  return context->own(new Session(std::move(*config), *context, router, source.client_socket));
}

}  // namespace farblock::local
