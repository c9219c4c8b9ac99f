#include "target/nvmf/tcp/send_buffer.h"

namespace farblock::target::nvmf::tcp {

bool SendBuffer::make_room(std::size_t size_bytes) {
  if (!has_room(size_bytes) && !blocked_) flush();
  if (error_ != 0 || !has_room(size_bytes)) return false;
  if (!copies_.acquire()) error_ = ENOMEM;
  return error_ == 0;
}

void SendBuffer::flush() {
  if (error_ != 0) return;
  if (unsent_bytes_ == 0 && stream_.holds_output()) error_ = stream_.send({}).error;
  while (unsent_bytes_ != 0 && send_run()) {
  }
  blocked_ = unsent_bytes_ != 0 || stream_.holds_output();
  if (unsent_bytes_ != 0) return;
  copied_bytes_ = kStartBytes;
  first_ = end_ = 0;
  ends_in_copy_ = has_spliced_ = false;
  copies_.release();
}

// Sends one spliced piece, or all pieces up to the next. Returns whether the stream may take more.
bool SendBuffer::send_run() {
  if (has_spliced_ && loans_[first_].spliced) {
    if (const auto io = splicer_.send(stream_.fd(), {&iovecs_[first_], 1})) {
      skip(io->size_bytes);
      error_ = io->error;
      return error_ == 0 && !splicer_.is_blocked();
    }
  }
  std::size_t end = has_spliced_ ? first_ + 1 : end_;
  while (end < end_ && !loans_[end].spliced) ++end;
  const std::span<iovec> run(&iovecs_[first_], end - first_);
  const net::IoResult io =
      end < end_ ? net::send_plain(stream_.fd(), run, true) : stream_.send(run);
  skip(io.size_bytes);
  error_ = io.error;
  return error_ == 0 && first_ == end;
}

void SendBuffer::skip(std::size_t size_bytes) {
  unsent_bytes_ -= size_bytes;
  for (; first_ != end_ && size_bytes >= iovecs_[first_].iov_len; ++first_) {
    size_bytes -= iovecs_[first_].iov_len;
    if (loans_[first_].buffer == exports::StagingQuota::kNoBuffer) continue;
    staging_->free(loans_[first_].buffer);
    freed_staging_ = true;
  }
  if (size_bytes == 0) return;
  iovec& cut = iovecs_[first_];
  cut = {static_cast<std::byte*>(cut.iov_base) + size_bytes, cut.iov_len - size_bytes};
}

void SendBuffer::drop() {
  fail(ECANCELED);
  skip(unsent_bytes_);
  splicer_.drop();
  copies_.release();
}

}  // namespace farblock::target::nvmf::tcp
