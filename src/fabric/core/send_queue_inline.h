// The two posts that a block request is made of, when nothing stands in their way. They then take a
// third of SendQueue::post()'s instructions.
#pragma once

#include "fabric/core/connection.h"

namespace farblock::fabric::detail {

inline bool SendQueue::is_clear_for(Post post) const {
  return next_ == tail_ && takes_shortcuts_ && !post.fence && has_room();
}

inline void SendQueue::note_started(OpKind kind, Post post, std::uint64_t size_bytes,
                                    CachedKey* key, Posted posted) {
  unflushed_ = true;
  const bool first_to_end = posted == Posted::kDone && empty();
  Op& op = at(next_);
  tail_ = ++next_;
  if (first_to_end && post.silent) {
    ++head_;
    return;
  }
  op.post = post;
  op.size_bytes = size_bytes;
  op.moved_bytes = 0;
  op.key = key;
  op.offered = nullptr;
  op.parts = posted == Posted::kPending ? 1 : 0;
  op.kind = kind;
  op.awaits_answer = false;
  running_ += op.parts;
  if (key != nullptr) ++key->users;
  if (first_to_end) connection_.schedule();
}

inline bool SendQueue::send_header_at_once(Bytes header, Post post) {
  if (!is_clear_for(post) || header.size() > kMaxHeaderBytes) return false;
  static constexpr wire::Prefix kPrefix{wire::Type::kActive};
  const Posted posted = connection_.send_frame(next_id(), {bytes_of(kPrefix), header});
  if (posted == Posted::kBusy) return false;
  note_started(OpKind::kActive, post, 0, nullptr, posted);
  return true;
}

[[gnu::always_inline]] inline bool SendQueue::write_at_once(const Slice& source,
                                                            const RemoteRegion& region,
                                                            std::uint64_t offset_bytes, Post post) {
  const std::size_t size_bytes = source.size_bytes;
  CachedKey* const key = connection_.keys.last_used(region.key);
  if (!is_clear_for(post) || key == nullptr || !key->direct || owner_has_writes_ ||
      size_bytes == 0 || size_bytes > kMaxTransferBytes ||
      !connection_.domain().reaches({&source, 1}) || !allows(region.access, Access::kWrite) ||
      !within(offset_bytes, size_bytes, region.size_bytes) ||
      key->check(offset_bytes, size_bytes, Access::kWrite) != Errc::kOk) {
    return false;
  }
  const Posted posted = connection_.with_link([&](Link& link) {
    return link.write(next_id(), {{&source, 1}, size_bytes, key->direct.get(), offset_bytes});
  });
  if (posted > Posted::kPending) return false;
  if (posted == Posted::kPending)
    at(next_).arguments.count_use(source, connection_.argument_store());
  note_started(OpKind::kWrite, post, size_bytes, key, posted);
  return true;
}

// A link that refuses a post may have ended the connection. That post is still queued, so that its
// completion brings the cause.

inline Errc SendQueue::post_active(Bytes header, std::span<const Slice> payload, Post post) {
  if (!connection_.takes_posts()) return Errc::kDisconnected;
  if (payload.empty() && send_header_at_once(header, post)) return Errc::kOk;
  return enqueue({OpKind::kActive, post, payload, header});
}

[[gnu::always_inline]] inline Errc SendQueue::post_write(std::span<const Slice> source,
                                                         const RemoteRegion& region,
                                                         std::uint64_t offset_bytes, Post post) {
  if (!connection_.takes_posts()) return Errc::kDisconnected;
  if (source.size() == 1 && write_at_once(source[0], region, offset_bytes, post)) return Errc::kOk;
  return enqueue({OpKind::kWrite, post, source, {}, &region, offset_bytes});
}

}  // namespace farblock::fabric::detail
