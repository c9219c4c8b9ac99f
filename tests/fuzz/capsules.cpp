// NVMe/RDMA: the private data of a connection request, and command capsules.
#include "fuzz/nvme_commands.h"
#include "fuzz/targets.h"
#include "protocol/nvme/nvm_command.h"
#include "protocol/nvme/rdma_capsule.h"
#include "protocol/nvme/rdma_connect.h"

namespace farblock::fuzz {
namespace {

void parse_private_data(Input& input) {
  const std::uint16_t queue_id = input.usually(1);
  const std::uint16_t last_entry = input.usually(31);
  const Buffer data = input.usually(joined(nvme::rdma::RequestData{0, queue_id, 128, last_entry}));
  const auto request = nvme::rdma::parse_connect_request(data, input.usually(16));
  reach(request ? "accepted" : "rejected");
  if (!request) return require_clean(request.error().why);
  require(request->queue_id <= nvme::kMaxIoQueues && request->entries >= 2 &&
              request->entries <= nvme::kMaxQueueEntries,
          "a queue is within the limits");
}

Buffer capsule_of(Input& input, NvmeCommand made) {
  using nvme::Sgl;
  const std::uint64_t type =
      input.usually(input.one_of({Sgl::kKeyed, Sgl::kKeyedInvalidate, Sgl::kInCapsule}));
  const std::uint64_t key = type == Sgl::kInCapsule ? 0 : 0x1234;
  made.command.sgl.address = input.usually(0);
  made.command.sgl.rest = type << 56 | key << 24 | input.usually(made.command.sgl.length_bytes());
  Buffer message = joined(made.command);
  if (type == Sgl::kInCapsule) message.insert(message.end(), made.data.begin(), made.data.end());
  message = input.usually(message);
  // A receive buffer holds no more. The copy ends where AddressSanitizer watches.
  return {message.begin(),
          message.begin() + std::min<std::size_t>(message.size(), nvme::rdma::kMaxCapsuleBytes)};
}

void parse_message(Input& input) {
  const unsigned block_shift = input.one_of({9, 12, 16});
  const Buffer message =
      capsule_of(input, input.below(4) == 1 ? admin_command(input)
                                            : io_command(input, 1 << 20, 1 << block_shift));
  const auto capsule = nvme::rdma::parse_capsule(message);
  if (!capsule || capsule->status != nvme::Status::kSuccess) return reach("failed");
  touch(capsule->data);
  const nvme::Sgl& sgl = capsule->command.sgl;
  const bool moves_remotely =
      capsule->needs_fetch() ||
      (sgl.length_bytes() != 0 && capsule->command.direction() == nvme::Direction::kToHost);
  if (moves_remotely) {
    reach("keyed");
    require(sgl.is_keyed() && sgl.length_bytes() <= nvme::kMaxTransferBytes,
            "a transfer has a key and is within the limit");
  } else if (!capsule->data.empty()) {
    reach("in capsule");
    require(capsule->data.size() == sgl.length_bytes(), "a capsule has all of its data");
  }
  const nvme::BlockOperation decoded = nvme::decode(capsule->command, capsule->data, block_shift);
  if (decoded.status != nvme::Status::kSuccess || !block::moves_data(decoded.operation)) return;
  require(decoded.length_bytes == sgl.length_bytes(), "the blocks fit the host's buffer");
}

}  // namespace

void fuzz_capsules(Input& input) {
  parse_private_data(input);
  while (!input.empty()) parse_message(input);
}

}  // namespace farblock::fuzz
