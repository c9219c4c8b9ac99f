// A library for LD_PRELOAD that makes a software device act as other cards do, and lists calls.
//
//   FARBLOCK_TEST_CARD=open-access  Like irdma and bnxt_re, it leaves remote access on.
//   FARBLOCK_TEST_CARD=on-demand    It offers on-demand paging. Such regions can carry no data.
//   FARBLOCK_TEST_CARD=plain-peers  It has no atomics in the conformance suite's peer processes.
//   FARBLOCK_TEST_STALE=N           The first N answers to a connect say "stale connection".
//   FARBLOCK_TEST_CALLS=FILE        Gets a line for each call that a test looks at.
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/mempolicy.h>
#include <rdma/rdma_cma.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <span>
#include <string>

namespace {

constexpr const char* kVerbs = "libibverbs.so.1";
constexpr const char* kManager = "librdmacm.so.1";
constexpr unsigned kIntel = 0x8086;
constexpr int kStaleConnection = 10;

template <typename Function>
Function* real(Function* /*ours*/, const char* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen(library, RTLD_NOW), name));
}

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool card_is(const char* kind) { return setting("FARBLOCK_TEST_CARD") == kind; }

bool is_peer_process() {
  std::string arguments;
  std::getline(std::ifstream("/proc/self/cmdline"), arguments);
  return arguments.find("--peer") != std::string::npos;
}

void note(const std::string& line) {
  const std::string path = setting("FARBLOCK_TEST_CALLS");
  if (path.empty()) return;
  const int fd = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  dprintf(fd, "%s\n", line.c_str());
  close(fd);
}

std::string field(const char* name, unsigned long value) {
  return std::string(" ") + name + "=" + std::to_string(value);
}

std::string placement() {
  int mode = MPOL_DEFAULT;
  syscall(SYS_get_mempolicy, &mode, nullptr, 0UL, nullptr, 0UL);
  return field("prefers_node", mode == MPOL_PREFERRED ? 1 : 0);
}

std::atomic<decltype(verbs_context::query_device_ex)> real_query;

int query(ibv_context* context, const ibv_query_device_ex_input* input, ibv_device_attr_ex* found,
          std::size_t size) {
  const int error = real_query.load()(context, input, found, size);
  if (card_is("open-access")) found->orig_attr.vendor_id = kIntel;
  if (card_is("plain-peers") && is_peer_process()) found->orig_attr.atomic_cap = IBV_ATOMIC_NONE;
  if (card_is("on-demand") && size == sizeof *found) {
    found->odp_caps.general_caps = IBV_ODP_SUPPORT;
    found->odp_caps.per_transport_caps.rc_odp_caps = IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE;
  }
  return error;
}

int advise(ibv_pd* /*domain*/, ibv_advise_mr_advice advice, std::uint32_t /*flags*/,
           ibv_sge* ranges, std::uint32_t count) {
  for (const ibv_sge& range : std::span(ranges, count)) {
    note("prefetch" + field("address", range.addr) + field("bytes", range.length) +
         field("for_writing", advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE ? 1 : 0));
  }
  return 0;
}

}  // namespace

extern "C" {

// The two calls above are made through a device's table, and not by their names.
ibv_context** rdma_get_devices(int* count) {
  ibv_context** list = real(rdma_get_devices, kManager, __func__)(count);
  for (ibv_context** each = list; each != nullptr && *each != nullptr; ++each) {
    verbs_context* calls = verbs_get_ctx(*each);
    if (calls->query_device_ex == query) continue;
    real_query = calls->query_device_ex;
    calls->query_device_ex = query;
    calls->advise_mr = advise;
  }
  return list;
}

int ibv_modify_qp(ibv_qp* pair, ibv_qp_attr* attributes, int mask) {
  if (card_is("open-access")) {
    attributes->qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  }
  if ((mask & IBV_QP_DEST_QPN) != 0 && attributes->dest_qp_num == pair->qp_num) note("loopback");
  if ((mask & IBV_QP_TIMEOUT) != 0) note("ready" + field("timeout", attributes->timeout));
  return real(ibv_modify_qp, kVerbs, __func__)(pair, attributes, mask);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, std::size_t size, std::uint64_t iova,
                         unsigned access) {
  const auto flag = [&](const char* name, unsigned bit) {
    return field(name, (access & bit) != 0 ? 1 : 0);
  };
  note("register" + field("address", iova) + field("bytes", size) +
       flag("relaxed", IBV_ACCESS_RELAXED_ORDERING) + flag("on_demand", IBV_ACCESS_ON_DEMAND) +
       flag("huge", IBV_ACCESS_HUGETLB) +
       flag("remote", IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) + placement());
  if ((access & IBV_ACCESS_ON_DEMAND) != 0) size = 1;  // Pinning it would bring in all its pages.
  access &= ~unsigned{IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB};
  return real(ibv_reg_mr_iova2, kVerbs, __func__)(domain, address, size, iova, access);
}

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* owner, ibv_comp_channel* channel,
                      int vector) {
  note("queue" + field("vector", vector) + placement());
  return real(ibv_create_cq, kVerbs, __func__)(context, entries, owner, channel, vector);
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
  static std::atomic<int> stale = std::atoi(setting("FARBLOCK_TEST_STALE").c_str());
  const int status = real(rdma_get_cm_event, kManager, __func__)(channel, event);
  if (status == 0 && (*event)->event == RDMA_CM_EVENT_CONNECT_RESPONSE && stale-- > 0) {
    (*event)->event = RDMA_CM_EVENT_REJECTED;
    (*event)->status = kStaleConnection;
    (*event)->param.conn = {};
    note("stale");
  }
  return status;
}

}  // extern "C"
