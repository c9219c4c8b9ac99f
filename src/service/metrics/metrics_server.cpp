#include "service/metrics/metrics_server.h"

#include <netinet/in.h>

#include <mutex>

#include "fabric/setup/address.h"
#include "os/error.h"
#include "os/socket/socket.h"
#include "service/metrics/metrics_text.h"

namespace farblock::service {
namespace {

Result<fabric::Address> parse_metrics_address(std::string_view text) {
  std::string full(text);
  if (text.find(':') == std::string_view::npos) full.insert(0, ":");
  if (full.starts_with(':') && full.rfind(':') == 0) full.insert(0, "127.0.0.1");
  auto address = fabric::Address::parse("tcp://" + full);
  if (address && address->path.empty() && !full.ends_with(']')) return address;
  return fail(Errc::kInvalidArgument,
              "'{}' is no address for metrics; write PORT, HOST:PORT or [IPV6]:PORT, such as 9742",
              printable(text));
}

// Puts the port that was chosen into `address`.
Result<os::Fd> listen_for_scrapes(os::IpAddress& address) {
  os::Fd fd(socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int yes = 1;
  socklen_t size = sizeof(address.storage);
  if (!fd || setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) != 0 ||
      bind(fd.get(), address.get(), address.size()) != 0 || listen(fd.get(), SOMAXCONN) != 0 ||
      getsockname(fd.get(), reinterpret_cast<sockaddr*>(&address.storage), &size) != 0) {
    return fail(Errc::kIo, "cannot serve metrics on {}: {}; choose another address",
                address.to_string(), errno_error(errno).message);
  }
  return fd;
}

std::string answer_scrape(std::string_view request, const StatusSource& source) {
  const std::string_view line = request.substr(0, request.find('\r'));
  const std::string_view method = line.substr(0, line.find(' '));
  const auto reply = [&](std::string_view status, std::string_view body = "GET /metrics\n") {
    return fmt::format(
        "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
        "Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        status, body.size(), method == "HEAD" ? "" : body);
  };
  if (!line.ends_with(" HTTP/1.1") && !line.ends_with(" HTTP/1.0")) return reply("400 Bad Request");
  if (method != "GET" && method != "HEAD") return reply("405 Method Not Allowed");
  const std::string_view rest = line.substr(method.size() + 1);
  if (rest.substr(0, rest.find_first_of(" ?")) != "/metrics") return reply("404 Not Found");
  static std::mutex scrape_mutex;  // Scrapes use one core at most.
  const std::lock_guard lock(scrape_mutex);
  return reply("200 OK", metrics_text(source()));
}

}  // namespace

Result<> check_metrics_address(std::string_view address) {
  FARBLOCK_TRY(parse_metrics_address(address));
  return {};
}

Result<std::unique_ptr<RequestServer>> start_metrics(std::string_view address,
                                                     const StatusSource& status,
                                                     const LogCallback& sink) {
  const auto parsed = parse_metrics_address(address);
  FARBLOCK_TRY(parsed);
  auto found = os::resolve(parsed->host, parsed->port);
  if (!found) return fail(found.error(), "cannot serve metrics");
  auto listener = listen_for_scrapes(found->front());
  FARBLOCK_TRY(listener);
  log(sink, LogLevel::kInfo, "metrics on http://{}/metrics", found->front().to_string());
  return RequestServer::start(
      {.name = "metrics",
       .listener = listener->get(),
       .listener_owner = std::make_shared<os::Fd>(std::move(*listener)),
       .request_end = "\r\n\r\n",
       .answer = [status](std::string_view request) { return answer_scrape(request, status); },
       .log = sink});
}

}  // namespace farblock::service
