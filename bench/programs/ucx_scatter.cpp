// UCX's way to move scattered pages: a put or a get for each. ucx_perftest cannot do that, because
// it uses one buffer. The pages are picked as by `farblock perf client --operation read-batch`.
//
//   bench_ucx_scatter read|write latency|rate RANGE_BYTES RANGES SPAN_BYTES WINDOW SECONDS
//                     SERVER_CPU CLIENT_CPU
//
// It prints the batches a second. UCX_TLS chooses the transport.
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <vector>

#include "must.h"
#include "os/clock.h"
#include "os/thread/thread.h"
#include "tools/perf/random_pages.h"

namespace farblock::bench {
namespace {

constexpr int kOwnersByte = 0xa5;

void check(ucs_status_t status, std::string_view what) {
  if (status != UCS_OK) die(fmt::format("{}: {}", what, ucs_status_string(status)));
}

/// The process ends without closing it.
struct Side {
  explicit Side(std::size_t span_bytes, int fill) {
    const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    check(ucp_init(&params, nullptr, &context), "ucp_init");
    const ucp_worker_params_t single{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SINGLE};
    check(ucp_worker_create(context, &single, &worker), "ucp_worker_create");
    // Only memory that UCX has allocated is mapped by a peer on this machine.
    const ucp_mem_map_params_t map{
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = span_bytes,
        .flags = UCP_MEM_MAP_ALLOCATE};
    check(ucp_mem_map(context, &map, &handle), "ucp_mem_map");
    ucp_mem_attr_t attributes{.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    check(ucp_mem_query(handle, &attributes), "ucp_mem_query");
    memory = static_cast<std::byte*>(attributes.address);
    std::memset(memory, fill, span_bytes);
  }

  ucp_context_h context = nullptr;
  ucp_worker_h worker = nullptr;
  ucp_mem_h handle = nullptr;
  std::byte* memory = nullptr;
};

void send_packet(int socket, const void* data, std::size_t size_bytes) {
  if (send(socket, data, size_bytes, 0) < 0) die("the client has gone");
}

std::vector<std::byte> receive_packet(int socket) {
  std::vector<std::byte> packet(65536);
  if (recv(socket, packet.data(), packet.size(), 0) <= 0) die("the server has gone");
  return packet;
}

[[noreturn]] void serve(int socket, std::size_t span_bytes) {
  const Side side(span_bytes, kOwnersByte);
  ucp_address_t* address = nullptr;
  void* rkey = nullptr;
  std::size_t size_bytes = 0;
  check(ucp_worker_get_address(side.worker, &address, &size_bytes), "ucp_worker_get_address");
  send_packet(socket, address, size_bytes);
  check(ucp_rkey_pack(side.context, side.handle, &rkey, &size_bytes), "ucp_rkey_pack");
  send_packet(socket, rkey, size_bytes);
  send_packet(socket, &side.memory, sizeof(side.memory));
  for (;;) ucp_worker_progress(side.worker);
}

struct Load {
  bool reads;
  bool one_at_a_time;
  std::size_t range_bytes;
  std::size_t ranges;
  std::size_t span_bytes;
  std::size_t window;  ///< In batches.
};

class Client {
 public:
  Client(int socket, const Load& load)
      : load_(load), side_(load.span_bytes, 0), pages_(load.span_bytes, load.range_bytes) {
    const std::vector<std::byte> address = receive_packet(socket);
    const ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                 .address = reinterpret_cast<const ucp_address_t*>(address.data())};
    check(ucp_ep_create(side_.worker, &params, &endpoint_), "ucp_ep_create");
    check(ucp_ep_rkey_unpack(endpoint_, receive_packet(socket).data(), &rkey_),
          "ucp_ep_rkey_unpack");
    std::memcpy(&remote_, receive_packet(socket).data(), sizeof(remote_));

    flush_.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    flush_.user_data = &pending_;
    flush_.cb.send = [](void* request, ucs_status_t status, void* pending) {
      check(status, "an operation failed");
      --*static_cast<std::size_t*>(pending);
      ucp_request_free(request);
    };
    transfer_ = flush_;
    transfer_.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    transfer_.memh = side_.handle;

    note(ucp_get_nbx(endpoint_, side_.memory, 1, remote_, rkey_, &transfer_));
    wait_until_pending(0);
    if (*side_.memory != std::byte{kOwnersByte}) die("a get brought the wrong byte");
  }

  /// Returns the batches a second.
  double run(Duration time) {
    constexpr std::uint64_t kBatchesForEachLook = 8;
    const TimePoint start = os::now();
    std::uint64_t batches = 0;
    do {
      post_batch();
      if (load_.one_at_a_time) finish();
    } while (++batches % kBatchesForEachLook != 0 || os::now() - start < time);
    finish();
    return static_cast<double>(batches) / in_seconds(os::now() - start);
  }

 private:
  void post_batch() {
    for (std::size_t i = 0; i < load_.ranges; ++i) {
      wait_until_pending(load_.window * load_.ranges - 1);
      const tools::RandomPages::Pair pair = pages_.next();
      std::byte* const local = side_.memory + pair.local_offset_bytes;
      const std::uint64_t remote = remote_ + pair.remote_offset_bytes;
      note(load_.reads
               ? ucp_get_nbx(endpoint_, local, load_.range_bytes, remote, rkey_, &transfer_)
               : ucp_put_nbx(endpoint_, local, load_.range_bytes, remote, rkey_, &transfer_));
    }
  }

  void finish() {
    if (!load_.reads) note(ucp_ep_flush_nbx(endpoint_, &flush_));
    wait_until_pending(0);
  }

  void note(ucs_status_ptr_t request) {
    if (UCS_PTR_IS_ERR(request)) check(UCS_PTR_STATUS(request), "cannot post");
    if (request != nullptr) ++pending_;
  }

  void wait_until_pending(std::size_t most) const {
    while (pending_ > most) ucp_worker_progress(side_.worker);
  }

  const Load load_;
  const Side side_;
  tools::RandomPages pages_;
  ucp_ep_h endpoint_ = nullptr;
  ucp_rkey_h rkey_ = nullptr;
  std::uint64_t remote_ = 0;
  ucp_request_param_t flush_{};
  ucp_request_param_t transfer_{};
  std::size_t pending_ = 0;
};

void run(std::span<char*> arguments) {
  if (arguments.size() != 10) die("see the first comment in bench/programs/ucx_scatter.cpp");
  const auto number = [&](std::size_t i) { return std::strtoull(arguments[i], nullptr, 10); };
  const Load load{std::string_view(arguments[1]) == "read",
                  std::string_view(arguments[2]) == "latency",
                  number(3),
                  number(4),
                  number(5),
                  number(6)};
  if (load.range_bytes == 0 || load.range_bytes > load.span_bytes ||
      load.ranges * load.window == 0) {
    die("a range must fit in the span, and RANGES and WINDOW be above zero");
  }
  const auto time = std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(std::strtod(arguments[7], nullptr)));

  int sockets[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) != 0) die("cannot make a socket pair");
  const pid_t server = fork();
  if (server < 0) die("cannot fork");
  close(sockets[server == 0 ? 1 : 0]);
  must(os::pin_this_thread(number(server == 0 ? 8 : 9)));
  if (server == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    serve(sockets[0], load.span_bytes);
  }
  Client client(sockets[1], load);
  client.run(time / 10);
  fmt::print("{}\n", client.run(time));
  std::fflush(stdout);
  kill(server, SIGKILL);
  waitpid(server, nullptr, 0);
}

}  // namespace
}  // namespace farblock::bench

int main(int argc, char** argv) {
  farblock::bench::run({argv, static_cast<std::size_t>(argc)});
  std::_Exit(0);
}
