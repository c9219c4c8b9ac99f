// The private data with which NVMe/RDMA asks for a connection, and accepts or rejects it.
#pragma once

#include <array>
#include <string>

#include "farblock/result.h"
#include "os/bytes.h"
#include "protocol/nvme/limits.h"

namespace farblock::nvme::rdma {

struct RequestData {
  Le16 format = 0;
  Le16 queue_id = 0;
  Le16 host_receives = 0;
  Le16 last_entry = 0;  ///< The size of the submission queue, less one.
  std::array<std::uint8_t, 24> unused{};
};
static_assert(sizeof(RequestData) == 32);

struct AcceptData {
  Le16 format = 0;
  Le16 receives = 0;
  std::array<std::uint8_t, 28> reserved{};
};
static_assert(sizeof(AcceptData) == 32);

enum class RejectStatus : std::uint16_t {
  kInvalidLength = 1,
  kInvalidFormat = 2,
  kInvalidQueueId = 3,
  kInvalidQueueSize = 4,
  kInvalidHostReceives = 5,
  kNoResources = 6,
  kInvalidReadDepth = 7,
};

struct RejectData {
  explicit RejectData(RejectStatus why) : status(static_cast<std::uint16_t>(why)) {}

  Le16 format = 0;
  Le16 status;
};
static_assert(sizeof(RejectData) == 4);

/// What a valid request asks for.
struct QueueRequest {
  std::uint16_t queue_id = 0;
  std::uint32_t entries = 0;  ///< From 2 to kMaxQueueEntries.
};

struct Rejection {
  RejectStatus status;
  std::string why;  ///< For the log.
};

/// `private_data` may be padded. `read_depth` is how many of our RDMA reads the host takes at once.
inline tl::expected<QueueRequest, Rejection> parse_connect_request(Bytes private_data,
                                                                   unsigned read_depth) {
  using std::to_string;
  const auto reject = [](RejectStatus status, std::string why) {
    return tl::unexpected(Rejection{status, std::move(why)});
  };
  const std::optional<RequestData> data = take<RequestData>(private_data);
  if (!data) return reject(RejectStatus::kInvalidLength, "its private data is too short for NVMe");
  if (data->format != 0) {
    return reject(
        RejectStatus::kInvalidFormat,
        "its private data is not NVMe's; farblock's own clients need an rdma:// listener");
  }
  const std::uint32_t entries = data->last_entry + 1U;
  if (data->queue_id > kMaxIoQueues) {
    return reject(RejectStatus::kInvalidQueueId, "it asks for queue " + to_string(data->queue_id) +
                                                     ", and the last is " +
                                                     to_string(kMaxIoQueues));
  }
  if (entries < 2 || entries > kMaxQueueEntries) {
    return reject(RejectStatus::kInvalidQueueSize,
                  "it asks for a queue size of " + to_string(entries) + ", and a queue has 2 to " +
                      to_string(kMaxQueueEntries) + " entries");
  }
  // A full queue has one entry unused.
  if (data->host_receives < entries - 1) {
    return reject(RejectStatus::kInvalidHostReceives,
                  "it can receive only " + to_string(data->host_receives) +
                      " responses for a queue of " + to_string(entries) + " entries");
  }
  if (read_depth == 0) {
    return reject(RejectStatus::kInvalidReadDepth,
                  "it allows no RDMA reads, with which a target fetches its data");
  }
  return QueueRequest{data->queue_id, entries};
}

}  // namespace farblock::nvme::rdma
