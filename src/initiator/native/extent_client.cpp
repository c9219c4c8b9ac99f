#include "initiator/native/extent_client.h"

#include "os/error.h"
#include "protocol/native/extents.h"

namespace farblock::initiator::native {
namespace {

protocol::ExtentsRequest request_for(const ExtentQuery& query) {
  return {query.range.offset_bytes, query.range.length_bytes, protocol::kMaxExtents};
}

}  // namespace

Result<> ExtentClient::send_next(std::uint64_t target_features) {
  while (!asked_) {
    const std::shared_ptr<ExtentQuery> query = state_.next_extent_query();
    if (!query) break;
    if ((target_features & protocol::kFeatureExtents) == 0) {
      const block::Extent all = query->range;
      state_.answer(*query, block::ExtentMap{{all}, all.offset_bytes + all.length_bytes});
      continue;
    }
    protocol::Control request{.step = protocol::Step::kExtents};
    request.set_body(request_for(*query));
    FARBLOCK_TRY(assign(sequence_, link_.send(std::move(request))));
    asked_ = query;
  }
  return {};
}

bool ExtentClient::take_reply(const protocol::Control& message) {
  if (!asked_ || message.step != protocol::Step::kExtents || message.sequence != sequence_) {
    return false;
  }
  const std::shared_ptr<ExtentQuery> query = std::exchange(asked_, nullptr);
  const std::uint32_t block_size_bytes = state_.volume().block_size_bytes;
  state_.answer(*query,
                message.status == Errc::kOk
                    ? protocol::parse_extents(message, request_for(*query), block_size_bytes)
                    : fail(message.status, "{}", printable(message.text)));
  return true;
}

}  // namespace farblock::initiator::native
