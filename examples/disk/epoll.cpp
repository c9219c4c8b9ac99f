// A queue in an epoll loop: reads a whole disk, many requests at once, and counts the bytes that
// are not zero.
//
//   epoll shm:t.sock/scratch
#include <farblock/disk.h>
#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cstdio>

namespace {

using farblock::Errc;

constexpr std::uint32_t kDepth = 16;
constexpr std::uint32_t kPieceBytes = 128 * 1024;

int report(std::string_view why) {
  std::fprintf(stderr, "%.*s\n", static_cast<int>(why.size()), why.data());
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fprintf(stderr, "usage: %s ADDRESS\n", argv[0]);
    return 2;
  }
  auto disk = farblock::Disk::open(argv[1]);
  if (!disk) return report(disk.error().message);
  // The buffer comes first, so that it outlives the queue's requests.
  auto buffer = disk->allocate(kDepth * kPieceBytes);
  if (!buffer) return report(buffer.error().message);
  auto queue = disk->open_queue(kDepth);
  if (!queue) return report(queue.error().message);

  const int epoll = epoll_create1(EPOLL_CLOEXEC);
  epoll_event event{.events = EPOLLIN, .data = {}};
  if (epoll_ctl(epoll, EPOLL_CTL_ADD, queue->fd(), &event) != 0) return report("epoll failed");

  // A request's tag says which piece of the buffer it reads into.
  const std::uint64_t size_bytes = disk->info().size_bytes;
  std::array<std::uint32_t, kDepth> lengths{};
  std::uint64_t started_bytes = 0;
  const auto read_next = [&](std::uint64_t tag) {
    lengths[tag] = std::min<std::uint64_t>(kPieceBytes, size_bytes - started_bytes);
    if (lengths[tag] == 0) return true;
    const std::uint64_t offset_bytes = started_bytes;
    started_bytes += lengths[tag];
    const farblock::Segment piece = buffer->segment(tag * kPieceBytes, lengths[tag]);
    return queue->read(offset_bytes, piece, tag) == Errc::kOk;
  };
  for (std::uint64_t tag = 0; tag < kDepth; ++tag) {
    if (!read_next(tag)) return report("a read was refused");
  }

  std::size_t used_bytes = 0;
  std::array<farblock::IoCompletion, kDepth> completions{};
  for (std::uint64_t read_bytes = 0; read_bytes < size_bytes;) {
    const std::size_t count = queue->poll(completions);
    if (count == 0 && queue->arm()) epoll_wait(epoll, &event, 1, -1);
    for (const farblock::IoCompletion& done : std::span(completions).first(count)) {
      if (done.status != Errc::kOk) return report(farblock::describe(done.status));
      const std::byte* piece = buffer->data() + done.tag * kPieceBytes;
      used_bytes += lengths[done.tag] - std::count(piece, piece + lengths[done.tag], std::byte{0});
      read_bytes += lengths[done.tag];
      if (!read_next(done.tag)) return report("a read was refused");
    }
  }
  std::printf("%zu bytes are not zero\n", used_bytes);
  return 0;
}
