// Reads nbdkit's command line, and checks its clients' credentials.
#define NBDKIT_API_VERSION 2

#include "client_check.h"

#include <getopt.h>
#include <nbdkit-plugin.h>
#include <strings.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

namespace farblock::nbd {
namespace {

constexpr int kFirstActivatedSocket = 3;

struct ServerFlags {
  bool unix_socket = false;
  bool standard_streams = false;
  bool tls_required = false;
  bool tls_checks_clients = false;
};

enum LongFlag : std::uint16_t { kTls = 256, kTlsChecksClients, kOther };

// The flags that matter, and all others that take a value, which could look like a flag.
constexpr const char* kShortFlags = "-D:e:g:i:p:P:st:u:U:";
constexpr auto kLongFlags = std::to_array<option>({
    {"unix", required_argument, nullptr, 'U'},
    {"single", no_argument, nullptr, 's'},
    {"stdin", no_argument, nullptr, 's'},
    {"tls", required_argument, nullptr, kTls},
    {"tls-psk", required_argument, nullptr, kTlsChecksClients},
    {"tls-verify-peer", no_argument, nullptr, kTlsChecksClients},
    {"debug", required_argument, nullptr, kOther},
    {"export-name", required_argument, nullptr, kOther},
    {"exportname", required_argument, nullptr, kOther},
    {"filter", required_argument, nullptr, kOther},
    {"group", required_argument, nullptr, kOther},
    {"ip-addr", required_argument, nullptr, kOther},
    {"ipaddr", required_argument, nullptr, kOther},
    {"log", required_argument, nullptr, kOther},
    {"mask-handshake", required_argument, nullptr, kOther},
    {"pid-file", required_argument, nullptr, kOther},
    {"pidfile", required_argument, nullptr, kOther},
    {"port", required_argument, nullptr, kOther},
    {"run", required_argument, nullptr, kOther},
    {"selinux-label", required_argument, nullptr, kOther},
    {"threads", required_argument, nullptr, kOther},
    {"tls-certificates", required_argument, nullptr, kOther},
    {"user", required_argument, nullptr, kOther},
    {},
});

bool means_required(const char* word) {
  return strcasecmp(word, "require") == 0 || strcasecmp(word, "required") == 0 ||
         strcasecmp(word, "force") == 0;
}

// Uses getopt_long as nbdkit does, so that "-rU" and abbreviations mean the same.
ServerFlags parse_flags(std::vector<std::string>& words) {
  std::vector<char*> arguments(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  const int servers_index = std::exchange(optind, 0);
  const int servers_errors = std::exchange(opterr, 0);
  ServerFlags flags;
  for (int flag = 0; flag != -1;) {
    flag = getopt_long(static_cast<int>(words.size()), arguments.data(), kShortFlags,
                       kLongFlags.data(), nullptr);
    if (flag == 'U') flags.unix_socket = true;
    if (flag == 's') flags.standard_streams = true;
    if (flag == kTls) flags.tls_required = means_required(optarg);
    if (flag == kTlsChecksClients) flags.tls_checks_clients = true;
  }
  optind = servers_index;
  opterr = servers_errors;
  return flags;
}

// Returns -1 if `fd` is not a socket.
int socket_option(int fd, int name) {
  int value = 0;
  socklen_t size = sizeof(value);
  return getsockopt(fd, SOL_SOCKET, name, &value, &size) == 0 ? value : -1;
}

tl::unexpected<Error> denied(const std::string& why) {
  return tl::unexpected(Error{Errc::kAccessDenied, why + "; insecure=true lets everyone in"});
}

}  // namespace

Result<ClientCheck> ClientCheck::for_this_server() {
  std::vector<std::string> words;
  std::ifstream command_line("/proc/self/cmdline");
  for (std::string word; std::getline(command_line, word, '\0');) words.push_back(word);
  if (words.empty()) return denied("cannot tell where nbdkit listens; mount /proc");
  const ServerFlags flags = parse_flags(words);

  ClientCheck check;
  check.first_user_ = geteuid();
  if (flags.tls_required && flags.tls_checks_clients) return check;
  if (flags.unix_socket) {
    check.rule_ = Rule::kUnixSocket;
    return check;
  }
  const bool activated = socket_option(kFirstActivatedSocket, SO_ACCEPTCONN) == 1;
  if (activated || flags.standard_streams) {
    const int family = socket_option(activated ? kFirstActivatedSocket : STDIN_FILENO, SO_DOMAIN);
    if (family == AF_UNIX) check.rule_ = Rule::kOwnUser;
    if (family == AF_UNIX || family == -1) return check;
  }
  return denied(
      "anyone who can reach nbdkit could use the volume; give nbdkit -U SOCKET, or --tls=require "
      "with --tls-psk or --tls-verify-peer");
}

Result<> ClientCheck::admit() const {
  if (rule_ == Rule::kAnyone) return {};
  sockaddr_storage peer{};
  socklen_t size = sizeof(peer);
  if (nbdkit_peer_name(reinterpret_cast<sockaddr*>(&peer), &size) == -1 ||
      peer.ss_family != AF_UNIX) {
    return denied("refused a client that is not on a Unix socket");
  }
  if (rule_ == Rule::kUnixSocket) return {};
  const std::int64_t user = nbdkit_peer_uid();
  if (user == 0 || user == first_user_ || user == geteuid()) return {};
  return denied("refused user " + std::to_string(user) + ", who is neither root nor nbdkit's user");
}

}  // namespace farblock::nbd
