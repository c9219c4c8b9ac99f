#include "target/nvmf/tcp/poll_group.h"

#include "target/nvmf/tcp/connection.h"

namespace farblock::target::nvmf::tcp {

TcpPollGroup::TcpPollGroup(Server& server, const KeyRing& target_keys, os::Mapping buffer,
                           os::Epoll epoll)
    : keys(target_keys),
      receive_buffer(std::move(buffer)),
      sockets(std::move(epoll)),
      server_(server),
      loop_(server.context.loop) {}

Result<std::unique_ptr<PollGroup>> TcpPollGroup::create(Server& server, const KeyRing& keys) {
  auto epoll = os::Epoll::create();
  FARBLOCK_TRY(epoll);
  auto buffer = os::Mapping::anonymous(Receiver::kSharedBufferBytes);
  FARBLOCK_TRY(buffer);
  std::unique_ptr<TcpPollGroup> group(
      new TcpPollGroup(server, keys, std::move(*buffer), std::move(*epoll)));
  FARBLOCK_TRY(group->loop_.watch(*group, group->sockets.epoll().fd()));
  return std::unique_ptr<PollGroup>(std::move(group));
}

TcpPollGroup::~TcpPollGroup() {
  loop_.unwatch(sockets.epoll().fd());
  loop_.forget(*this);
}

bool TcpPollGroup::poll() {
  advances_again_ = false;
  bool worked = !to_visit_.empty();
  to_visit_.drain([](TcpConnection& connection) { connection.visit(); });
  worked |= busy.poll(sockets);
  return server_.advance() || worked;
}

bool TcpPollGroup::arm() {
  if (advances_again_ || !to_visit_.empty()) return false;
  scratch_pool.trim(os::coarse_now());
  return busy.arm();
}

}  // namespace farblock::target::nvmf::tcp
