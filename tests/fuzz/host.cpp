// Making, withdrawing and checking a host's regions.
#include "fuzz/host.h"

#include <csignal>
#include <map>

#include "fabric/core/zero_copy_send.h"

namespace farblock::fuzz {

using fabric::Access;

Host& Host::of(std::string_view scheme, std::size_t index) {
  // Never destroyed: OpenSSL may have gone by then.
  static auto& hosts = *new std::map<std::pair<std::string_view, std::size_t>, Host>;
  return hosts.try_emplace({scheme, index}, scheme).first->second;
}

Host::Host(std::string_view scheme)
    : domain(must(fabric::Domain::open(scheme, {.log = checked_log}))),
      worker(must(fabric::Worker::create(domain))),
      local(must(domain.allocate(kLargeBytes))),
      read_only_(512) {
  regions[kReadOnlyHeap] = must(domain.register_memory(read_only_, {Access::kRead}));
  regions[kReadOnlyShared] = must(domain.allocate(kLargeBytes, Access::kRead));
  std::memset(local.data(), 1, kLargeBytes);
  std::signal(SIGPIPE, SIG_IGN);
  fabric::allow_zero_copy_send(local);  // So that tcp makes batches.
  renew(kHeap);
  renew(kFile);
}

bool Host::poll() const {
  static_cast<void>(worker->arm());
  return worker->poll();
}

bool Host::renew(Kind kind) {
  spoilt_[kind] = regions[kind].withdraw() != Errc::kOk;
  if (spoilt_[kind]) return false;
  if (kind == kHeap) {
    heap_ = Buffer(kLargeBytes);
    regions[kind] = must(domain.register_memory(heap_, {Access::kReadWrite}));
  } else {
    file_.emplace(kLargeBytes);
    regions[kind] =
        must(domain.register_memory(file_->mapping.bytes(), {Access::kReadWrite, file_->fd.get()}));
  }
  return true;
}

void Host::shrink_file(std::size_t size_bytes) {
  file_->resize(size_bytes);
  spoilt_[kFile] = true;
}

void Host::tidy() {
  for (const Kind kind : {kHeap, kFile}) {
    require(!spoilt_[kind] || renew(kind), "a region can be withdrawn once its peers have gone");
  }
  require(read_only_ == Buffer(read_only_.size()), "no peer writes to a read-only region");
}

}  // namespace farblock::fuzz
