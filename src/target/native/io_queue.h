// A queue's connection at the target: parses its requests, moves their data and sends responses.
#pragma once

#include <vector>

#include "export/io_executor.h"
#include "protocol/native/io.h"
#include "target/native/server.h"

namespace farblock::target::native {

struct QueueRequest : exports::IoRequest {
  Le32 id;
  std::span<protocol::Segment> remote;  ///< The client's memory: checked, with no empty segment.
  std::size_t posted_segments = 0;
  SegmentLists::List list;  ///< Storage for `remote` and `segments`, if there are several.
  protocol::Segment only_remote{};
};

/// Requests arrive during the fabric's poll. After construction it allocates only to bind a region,
/// and while its session's SegmentLists grow. Thread: the worker's.
class IoQueue final : private fabric::Handler, public exports::IoExecutor<IoQueue, QueueRequest> {
 public:
  IoQueue(PollGroup& group, ConnectionId id, const exports::QueueGrant& grant, std::uint32_t depth,
          Server::Session& session, ConnectionLimiter::Slot slot);

  /// Whether this succeeds or not, the queue retires itself in the end.
  void accept(fabric::Request& request);

 private:
  friend IoExecutor;

  struct RegionBinding {
    fabric::RemoteRegion region;  // It has no size and no rights until it is bound.
    std::uint32_t users = 0;
  };

  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override;
  void on_error(fabric::Endpoint& endpoint, const Error& error) override;
  void on_closed(fabric::Endpoint& /*endpoint*/) override { on_transport_closed(); }
  void bind_region(Bytes header);
  Errc parse_segments(QueueRequest& request, std::size_t count, Bytes& list);
  template <typename PostOne>
  bool post_transfers(QueueRequest& request, PostOne post_one);
  bool is_posted(Errc status);
  Errc give_back(std::span<const protocol::Segment> segments);

  // The transport's functions, as IoExecutor describes them.
  bool send_data(QueueRequest& request);
  bool fetch_data(QueueRequest& request);
  bool send_response(QueueRequest& request);
  [[nodiscard]] bool can_tear_sector(const QueueRequest& request) const;
  bool borrow(QueueRequest& request);
  Errc give_back(QueueRequest& request) { return give_back(request.remote); }
  void release(QueueRequest& request);
  void submit() { group_.fabric->submit(); }
  void wake() { group_.wake(); }
  [[nodiscard]] bool has_sent_all() const { return endpoint_->finished() == endpoint_->posted(); }
  void say_waiting(Duration waited);
  void abort();
  void activate() { group_.server.activate(*this); }
  void retire() { group_.server.retire_queue(session_id_, id_); }

  PollGroup& group_;
  const ConnectionId id_;
  const std::uint64_t session_id_;
  SegmentLists& segment_lists_;
  const ConnectionLimiter::Slot slot_;
  fabric::Endpoint* endpoint_ = nullptr;  // Valid from accept() until on_closed().
  bool one_sided_ = false;
  bool sends_wait_notices_ = false;
  std::vector<RegionBinding> regions_;
};

}  // namespace farblock::target::native
