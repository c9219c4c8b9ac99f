#include "target/native/pool_steps.h"

#include "export/space_meter.h"
#include "os/error.h"
#include "protocol/native/pool.h"
#include "target/pool/commands.h"

namespace farblock::target::native {
namespace {

PoolCommand command_of(protocol::PoolRequest request, const exports::Peer& peer) {
  using Kind = PoolCommand::Kind;
  PoolCommand command{.key_name = peer.key_name,
                      .name = std::move(request.name),
                      .source = std::move(request.source),
                      .shared = request.shared,
                      .direct = request.direct,
                      .limits = request.limits,
                      .readers = std::move(request.readers),
                      .writers = std::move(request.writers),
                      .hosts = std::move(request.hosts),
                      .force = request.force,
                      .client = peer.address};
  if (request.step == protocol::Step::kSnapshot) command.kind = Kind::kSnapshot;
  if (request.step == protocol::Step::kDelete) command.kind = Kind::kDelete;
  if (request.size_bytes != 0) command.size_bytes = request.size_bytes;
  if (request.block_size_bytes != 0) command.block_size_bytes = request.block_size_bytes;
  return command;
}

}  // namespace

void PoolSteps::set_pool(PoolCommands& pool, PostEvent post) {
  pool_ = &pool;
  post_ = std::move(post);
  lister_.set_pool(pool);
}

void PoolSteps::start(exports::ConnectionId id, const protocol::Control& request) {
  if (request.step == protocol::Step::kList) return list(id, request);
  if (const Result<> sent = submit(id, request); !sent) clients_.finish(id, fail(sent.error()));
}

void PoolSteps::list(exports::ConnectionId id, const protocol::Control& request) {
  using protocol::ListRequest;
  const std::uint32_t flags = request.body_as<ListRequest>().value_or(ListRequest{}).flags;
  std::function<void()> go_on = [this, id, flags, text = request.text] {
    const exports::Peer* peer = clients_.peer_of(id);
    if (peer != nullptr) clients_.finish(id, lister_.page(id, *peer, flags, text).reply());
  };
  const bool is_first_page = request.text.empty() || (flags & ListRequest::kOnlyNamed) != 0;
  if (is_first_page && (flags & ListRequest::kWithDetails) != 0) {
    go_on = [this, answer = std::move(go_on)] { measure_space(answer); };
  }
  if (!is_first_page || pool_ == nullptr) return go_on();
  pool_->refresh(request.text,
                 [post = post_, go_on] { post([go_on](ControlPlane& /*control*/) { go_on(); }); });
}

void PoolSteps::measure_space(std::function<void()> done) {
  exports::SpaceMeters meters = volumes_.space_meters();
  if (meters.empty()) return done();
  jobs_.run([all = std::move(meters), completion = std::move(done)] {
    exports::measure_space(all);
    return completion;
  });
}

Result<> PoolSteps::submit(exports::ConnectionId id, const protocol::Control& request) {
  auto parsed = protocol::PoolRequest::parse(request);
  FARBLOCK_TRY(parsed);
  if (pool_ == nullptr) return fail(protocol::no_pool());
  const std::string made = request.step == protocol::Step::kDelete ? "" : parsed->name;

  PoolCommands::Callbacks callbacks;
  callbacks.progress = [this, id, post = post_](std::uint64_t done, std::uint64_t total) {
    post([this, id, done, total](ControlPlane& /*control*/) {
      protocol::Control notice{.step = protocol::Step::kProgress};
      notice.set_body(protocol::ProgressNotice{done, total});
      if (clients_.peer_of(id) != nullptr) clients_.notify(id, std::move(notice));
    });
  };
  callbacks.done = [this, id, made, post = post_](const Result<PoolReply>& reply) {
    post([this, id, made, reply](ControlPlane& /*control*/) {
      if (clients_.peer_of(id) == nullptr) return;
      clients_.finish(id, reply ? reply_to_command(id, made, reply->changed) : fail(reply.error()));
    });
  };
  pool_->submit(command_of(std::move(*parsed), *clients_.peer_of(id)), std::move(callbacks));
  return {};
}

Result<protocol::Control> PoolSteps::reply_to_command(exports::ConnectionId id,
                                                      const std::string& made, bool changed) {
  using protocol::ListRequest;
  constexpr std::uint32_t kFlags =
      ListRequest::kWithNvme | ListRequest::kWithDetails | ListRequest::kOnlyNamed;
  const protocol::PoolOutcome outcome{changed,
                                      lister_.page(id, *clients_.peer_of(id), kFlags, made)};
  if (made.empty() || !outcome.listing.volumes.empty()) return outcome.reply();
  return fail(Errc::kNotFound,
              "volume {} was made, but has been deleted or closed to this key since",
              printable(made));
}

}  // namespace farblock::target::native
