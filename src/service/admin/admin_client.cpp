#include "service/admin/admin_client.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "os/error.h"
#include "os/socket/socket.h"
#include "os/text/units.h"
#include "service/log/log_text.h"

namespace farblock::service {
namespace {

constexpr std::size_t kMaxAnswerBytes = 64 * kMiB;
constexpr std::size_t kMaxParallelQueries = 512;  // Within the usual limit on descriptors.

struct Query {
  os::Fd socket;  // Open until there is an outcome.
  std::string received;
  Result<Json> outcome;
};

Result<os::Fd> send_request(const AdminSocket& daemon, std::string_view request) {
  auto socket = os::connect_unix(daemon.path, SOCK_STREAM);
  FARBLOCK_TRY(socket);
  if (geteuid() != 0 && os::peer_credentials(socket->get()).uid != geteuid()) {
    return fail(Errc::kAccessDenied, "it is another user's; ask as that user or as root");
  }
  const std::string line = fmt::format("{}\n", request);
  FARBLOCK_TRY(os::send_with_fds(socket->get(), std::as_bytes(std::span(line))));
  return socket;
}

Result<Json> read_answer(const std::string& text) {
  if (text.empty()) return fail(Errc::kDisconnected, "it hung up with no answer; see its log");
  const std::optional<Json> answer = Json::parse(text);
  if (!answer || answer->names().empty()) {
    return fail(Errc::kProtocol, "its answer is cut short or garbled; try again");
  }
  const Json error = (*answer)["error"];
  if (!error.is_null()) return fail(Errc::kIo, "{}", one_line(error.text()));
  return *answer;
}

void receive_some(Query& query) {
  std::array<char, 16 * kKiB> bytes{};
  const ssize_t got = recv(query.socket.get(), bytes.data(), bytes.size(), 0);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (got > 0 && query.received.size() < kMaxAnswerBytes) {
    query.received.append(bytes.data(), got);
    return;
  }
  query.outcome = read_answer(query.received);
  query.socket.reset();
}

void gather_answers(std::vector<Query>& queries, TimePoint deadline) {
  const auto is_open = [](const Query& query) { return static_cast<bool>(query.socket); };
  std::vector<pollfd> fds(queries.size());
  while (std::any_of(queries.begin(), queries.end(), is_open) && os::now() < deadline) {
    for (std::size_t i = 0; i < fds.size(); ++i) fds[i] = {queries[i].socket.get(), POLLIN};
    poll(fds.data(), fds.size(), 50);
    for (std::size_t i = 0; i < fds.size(); ++i) {
      if (fds[i].revents != 0) receive_some(queries[i]);
    }
  }
}

}  // namespace

std::vector<Result<Json>> query_daemons(const std::vector<AdminSocket>& daemons,
                                        std::string_view request, Duration timeout) {
  const Failure timed_out =
      fail(Errc::kTimedOut, "no answer within {:g} s; it is paused or busy", in_seconds(timeout));
  std::vector<Result<Json>> outcomes;
  while (outcomes.size() < daemons.size()) {
    std::vector<Query> queries(std::min(daemons.size() - outcomes.size(), kMaxParallelQueries));
    for (std::size_t i = 0; i < queries.size(); ++i) {
      auto socket = send_request(daemons[outcomes.size() + i], request);
      queries[i].outcome = socket ? timed_out : fail(socket.error());
      if (socket) queries[i].socket = std::move(*socket);
    }
    gather_answers(queries, after(os::now(), timeout));
    for (Query& query : queries) outcomes.push_back(std::move(query.outcome));
  }
  return outcomes;
}

}  // namespace farblock::service
