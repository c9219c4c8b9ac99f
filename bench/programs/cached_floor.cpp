// The floor under a file in the page cache: one thread calls pread() or pwrite() at random places.
#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "floor.h"

int main(int argc, char** argv) {
  using namespace farblock;
  using namespace farblock::bench;
  const std::string_view mode = argc == 6 ? argv[1] : "";
  if (mode != "pread" && mode != "pwrite") {
    die(fmt::format("usage: {} pread|pwrite FILE IO_BYTES DEPTH MILLISECONDS", argv[0]));
  }
  const bool writes = mode == "pwrite";
  const os::Fd file(open(argv[2], writes ? O_RDWR : O_RDONLY));
  if (!file) die(fmt::format("cannot open {}: {}", argv[2], errno_error(errno).message));
  const auto number = [&](int index) { return std::strtoull(argv[index], nullptr, 10); };
  const std::size_t file_bytes = lseek(file.get(), 0, SEEK_END);
  const std::size_t io_bytes = number(3);
  const std::size_t depth = number(4);
  if (io_bytes == 0 || io_bytes > file_bytes || depth == 0) {
    die("IO_BYTES must fit in the file, and DEPTH must be above zero");
  }

  // As many buffers as a client at that depth has.
  const os::Mapping buffers = random_memory(depth * io_bytes);
  tools::Random random(1);
  std::uint64_t operations = 0;
  measure(std::chrono::milliseconds(number(5)), [&] {
    std::byte* const buffer = buffers.data() + operations % depth * io_bytes;
    const auto offset = static_cast<off_t>(random.below(file_bytes / io_bytes) * io_bytes);
    const ssize_t moved = writes ? pwrite(file.get(), buffer, io_bytes, offset)
                                 : pread(file.get(), buffer, io_bytes, offset);
    if (std::cmp_not_equal(moved, io_bytes)) die(fmt::format("{} gave {}", mode, moved));
    return ++operations;
  });
}
