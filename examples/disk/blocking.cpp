// Blocking calls: overwrites a disk's first block with a text, flushes, and reads it back.
//
//   blocking tcp://127.0.0.1:7420/scratch hello
#include <farblock/disk.h>

#include <cstdio>
#include <string>

namespace {

int report(const farblock::Error& error) {
  std::fprintf(stderr, "%s\n", error.message.c_str());
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fprintf(stderr, "usage: %s ADDRESS TEXT\n", argv[0]);
    return 2;
  }
  auto disk = farblock::Disk::open(argv[1], {.writable = true});
  if (!disk) return report(disk.error());

  std::string block = argv[2];
  block.resize(disk->info().block_size_bytes);
  if (auto done = disk->write(0, std::as_bytes(std::span(block))); !done)
    return report(done.error());
  if (auto done = disk->flush(); !done) return report(done.error());

  std::string back(block.size(), '\0');
  if (auto done = disk->read(0, std::as_writable_bytes(std::span(back))); !done) {
    return report(done.error());
  }
  std::printf("read back: %s\n", back.c_str());
  return 0;
}
