#include "volume/file/uring.h"

#include <liburing.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "os/error.h"

#ifdef __SANITIZE_THREAD__
extern "C" void __sanitizer_syscall_pre_impl_close(long fd);
#endif

namespace farblock::volume {
namespace {

// Rings count against the locked-memory limit, so they are small. Completions that do not fit
// wait in the kernel.
constexpr unsigned kSubmissionEntries = 128;
constexpr unsigned kCompletionEntries = 512;

// Found by measurement: with fewer, the system calls cost more than the overlap gains.
constexpr unsigned kBufferedReadsPerRelease = 12;

// The kernel gives a thread to each request that has to block. A volume may hold only a share of
// these threads, so that one which hangs leaves enough for the others.
constexpr std::size_t kMaxInKernelPerVolume = 128;
constexpr unsigned kUsualBusyVolumes = 32;

// One for each queue that does direct I/O on its client's memory. Further queues stage their data.
constexpr rlim_t kMaxKeptOpen = 1024;

int set_up(io_uring& ring, unsigned flags) {
  io_uring_params parameters{};
  parameters.flags = flags | IORING_SETUP_CQSIZE;
  parameters.cq_entries = kCompletionEntries;
  return io_uring_queue_init_params(kSubmissionEntries, &ring, &parameters);
}

// Returns the table's indexes. It is made at the start, because before Linux 5.13 that waits for
// all requests.
std::vector<unsigned> register_empty_file_table(io_uring& ring) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const std::vector<int> files(std::min(limit.rlim_cur, kMaxKeptOpen), -1);
  if (io_uring_register_files(&ring, files.data(), files.size()) < 0) return {};
  std::vector<unsigned> indexes(files.size());
  std::iota(indexes.begin(), indexes.end(), 0);
  return indexes;
}

UringVolume& volume_of(const Request& request) {
  return static_cast<UringVolume&>(*request.volume);
}

}  // namespace

Result<std::unique_ptr<Uring>> Uring::create() {
  auto raw = std::make_unique<io_uring>();
  // A worker polls, so the kernel need not interrupt it for each completion.
  int result = set_up(*raw, IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG);
  if (result == -EINVAL) result = set_up(*raw, 0);
  if (result < 0) return fail(errno_error(-result));

  std::unique_ptr<Uring> ring(new Uring(std::move(raw)));
  io_uring* made = ring->ring_.get();
  if ((made->features & IORING_FEAT_FAST_POLL) == 0) {
    return fail(Errc::kUnsupported, "it needs Linux 5.7 or later");
  }
  // A filter may allow a ring to be made and forbid its use.
  if (result = io_uring_get_events(made); result < 0) return fail(errno_error(-result));
  std::array<unsigned, 2> most_threads = {kMaxInKernelPerVolume * kUsualBusyVolumes, 0};
  io_uring_register_iowq_max_workers(made, most_threads.data());
  ring->free_indexes_ = register_empty_file_table(*made);
  return ring;
}

Uring::Uring(std::unique_ptr<io_uring> ring) : ring_(std::move(ring)) {}

Uring::~Uring() {
#ifdef __SANITIZE_THREAD__
  // liburing closes it without libc, so the number's next owner would seem to race with us.
  __sanitizer_syscall_pre_impl_close(ring_->ring_fd);
#endif
  io_uring_queue_exit(ring_.get());
}

void Uring::transfer(Request& request) {
  VolumeBacklog& backlog = volume_of(request).backlogs.of(*request.channel);
  backlog.waiting.push(request);
  advance(backlog);
}

void Uring::read_buffered(Request& request) {
  VolumeBacklog& backlog = volume_of(request).backlogs.of(*request.channel);
  if (backlog.buffered_reads.empty()) with_buffered_reads_.push(backlog);
  backlog.buffered_reads.push(request);
}

void Uring::release_buffered_reads() {
  for (auto due = std::exchange(with_buffered_reads_, {}); !due.empty();) {
    VolumeBacklog& backlog = due.pop();
    RequestList& reads = backlog.buffered_reads;
    for (unsigned left = kBufferedReadsPerRelease; left > 0 && !reads.empty(); --left) {
      backlog.waiting.push(reads.pop());
    }
    if (!reads.empty()) with_buffered_reads_.push(backlog);
    advance(backlog);
  }
}

void Uring::advance(VolumeBacklog& backlog) {
  while (backlog.in_kernel < kMaxInKernelPerVolume && !backlog.waiting.empty()) {
    Request& request = backlog.waiting.pop();
    if (prepare(request)) {
      ++backlog.in_kernel;
    } else {
      volume_of(request).on_transferred(request, false);
    }
  }
}

bool Uring::prepare(Request& request) {
  if (io_uring_sq_space_left(ring_.get()) == 0) submit();
  io_uring_sqe* entry = io_uring_get_sqe(ring_.get());
  if (entry == nullptr) return false;

  const bool reads = request.operation == block::Op::kRead;
  const int file = volume_of(request).fd();
  if (request.segments.size() == 1) {
    io_uring_prep_rw(reads ? IORING_OP_READ : IORING_OP_WRITE, entry, file,
                     request.segments[0].iov_base, request.length_bytes, request.offset_bytes);
  } else {
    io_uring_prep_rw(reads ? IORING_OP_READV : IORING_OP_WRITEV, entry, file,
                     request.segments.data(), request.segments.size(), request.offset_bytes);
  }
  io_uring_sqe_set_data(entry, &request);
  return true;
}

void Uring::submit() {
  // What the kernel has no memory for now stays in the ring, for the next call.
  if (io_uring_sq_ready(ring_.get()) != 0) io_uring_submit(ring_.get());
}

void Uring::reap() {
  std::array<io_uring_cqe*, 64> entries;
  while (const unsigned count =
             io_uring_peek_batch_cqe(ring_.get(), entries.data(), entries.size())) {
    for (const io_uring_cqe* entry : std::span(entries).first(count)) {
      auto& request = *static_cast<Request*>(io_uring_cqe_get_data(entry));
      VolumeBacklog& backlog = volume_of(request).backlogs.of(*request.channel);
      --backlog.in_kernel;
      volume_of(request).on_transferred(request, std::cmp_equal(entry->res, request.length_bytes));
      advance(backlog);
    }
    io_uring_cq_advance(ring_.get(), count);
  }
}

// The kernel closes a ring's registered files only after its last request has ended, even if the
// process is long gone: see io_ring_exit_work() in Linux.
std::optional<unsigned> Uring::keep_open(int fd) {
  if (free_indexes_.empty()) return std::nullopt;
  const unsigned index = free_indexes_.back();
  if (io_uring_register_files_update(ring_.get(), index, &fd, 1) != 1) return std::nullopt;
  free_indexes_.pop_back();
  return index;
}

void Uring::let_close(unsigned index) {
  int none = -1;
  io_uring_register_files_update(ring_.get(), index, &none, 1);
  free_indexes_.push_back(index);
}

bool Uring::has_work() const {
  return !with_buffered_reads_.empty() || io_uring_sq_ready(ring_.get()) != 0 ||
         io_uring_cq_ready(ring_.get()) != 0;
}

int Uring::fd() const { return ring_->ring_fd; }

}  // namespace farblock::volume
