// NVMe/TCP's PDUs as a host builds them, with a mistake now and then.
#pragma once

#include "fuzz/nvme_commands.h"
#include "protocol/nvme/tcp_pdu.h"

namespace farblock::fuzz {

class PduWriter {
 public:
  explicit PduWriter(Input& input) : input_(input) { format_.digests = input.below(4); }

  Buffer init_request() {
    using nvme::tcp::InitPdu;
    return usually_intact(joined(InitPdu{
        .common = {nvme::tcp::PduType::kInitRequest, 0, sizeof(InitPdu), 0, sizeof(InitPdu)},
        .alignment = input_.one_of<std::uint8_t>({0, 0, 7, 31}),
        .digests = format_.digests}));
  }

  Buffer capsule(nvme::Command command, Bytes data) {
    if (!data.empty()) {
      command.sgl.rest = std::uint64_t{nvme::Sgl::kInCapsule} << 56 | command.sgl.length_bytes();
    }
    return pdu(nvme::tcp::CommandPdu{{nvme::tcp::PduType::kCommand}, command}, data);
  }

  Buffer data(Le16 command_id, Le16 tag, std::uint32_t offset_bytes, Bytes data, bool last) {
    return pdu(nvme::tcp::DataPdu{{nvme::tcp::PduType::kHostData,
                                   last ? nvme::tcp::kLastData : std::uint8_t{0}},
                                  command_id,
                                  tag,
                                  offset_bytes,
                                  static_cast<std::uint32_t>(data.size())},
               data);
  }

  [[nodiscard]] bool has_damaged() const { return has_damaged_; }

 private:
  template <typename Header>
  Buffer pdu(Header header, Bytes data) {
    std::size_t start = sizeof(Header) + format_.header_digest_bytes();
    if (!data.empty() && input_.below(8) == 1) start = 252;
    header.common.flags |= format_.digests & (data.empty() ? nvme::tcp::kHeaderDigest : 0xff);
    header.common.header_bytes = sizeof(Header);
    header.common.data_offset_bytes = data.empty() ? 0 : start;
    header.common.pdu_bytes =
        start + (data.empty() ? 0 : data.size() + format_.data_digest_bytes());
    // Before the digest is made, so that the damage gets past it.
    Buffer bytes = joined(header);
    if (input_.rarely()) {
      input_.damage(bytes);
      has_damaged_ = true;
    }
    const auto append = [&](Bytes more) { bytes.insert(bytes.end(), more.begin(), more.end()); };
    if (format_.has_header_digest()) append(bytes_of(Le32(nvme::tcp::digest_of(bytes))));
    bytes.resize(start);
    append(data);
    if (!data.empty() && format_.has_data_digest()) {
      append(bytes_of(Le32(nvme::tcp::digest_of(data))));
    }
    return usually_intact(bytes);
  }

  Buffer usually_intact(const Buffer& right) {
    Buffer sent = input_.usually(right);
    has_damaged_ |= sent != right;
    return sent;
  }

  Input& input_;
  nvme::tcp::Format format_;
  bool has_damaged_ = false;
};

}  // namespace farblock::fuzz
