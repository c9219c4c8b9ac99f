// NVMe/TCP's receiver: the same bytes, cut into reads in two ways, must give the same events.
#include <map>

#include "fuzz/nvme_pdus.h"
#include "fuzz/targets.h"
#include "os/error.h"
#include "protocol/nvme/nvm_command.h"
#include "target/nvmf/tcp/receiver.h"

namespace farblock::fuzz {
namespace {

using target::nvmf::tcp::Receiver;

// Asks for the data of each command at once, with the command's id as the tag.
class PduRecorder final : private Receiver::Events {
 public:
  /// The sizes of the reads go round in `read_sizes`.
  std::string receive(Bytes stream, std::span<const std::size_t> read_sizes) {
    static Buffer shared(Receiver::kSharedBufferBytes);
    const auto receiver = std::make_unique<Receiver>(static_cast<Events&>(*this), shared.data());
    for (std::size_t turn = 0; !stream.empty() && !receiver->is_stopped(); ++turn) {
      const Receiver::ReadPlan plan = receiver->plan_read();
      require(plan.size_bytes != 0, "a read has room");
      const std::size_t size_bytes =
          std::min({stream.size(), plan.size_bytes, read_sizes[turn % read_sizes.size()]});
      std::size_t left_bytes = size_bytes;
      for (const iovec& part : std::span(plan.iovecs).first(plan.count)) {
        const std::size_t part_bytes = std::min(left_bytes, part.iov_len);
        std::memcpy(part.iov_base, stream.data(), part_bytes);
        stream = stream.subspan(part_bytes);
        left_bytes -= part_bytes;
      }
      receiver->consume(size_bytes);
    }
    return events_;
  }

 private:
  struct Asked : nvme::tcp::Transfer {
    Buffer data;
  };

  void record(std::string_view kind, Bytes fields, Bytes data = {}, bool intact = true) {
    reach(intact ? kind : "damaged");
    events_ += fmt::format("{}{}{}{}", kind, text_of(fields), nvme::tcp::digest_of(data), intact);
  }

  void on_initialized(const nvme::tcp::Format& format) override {
    record("initialized", bytes_of(format));
    Buffer header(nvme::tcp::kMaxEncodedBytes);
    format.encode_data_header(header.data(), 0, 0, 1, 0);
  }

  void on_capsule(const nvme::Command& command, Bytes data, bool intact) override {
    require(data.size() <= nvme::kMaxInCapsuleBytes, "a capsule's data is within the limit");
    const nvme::tcp::CommandData found = nvme::tcp::find_data(command, data);
    record("capsule", bytes_of(command), found.in_capsule, intact);
    static_cast<void>(nvme::decode(command, found.in_capsule, 9));
    const std::uint32_t size_bytes = command.sgl.length_bytes();
    if (found.needs_transfer && size_bytes <= 64 * kKiB) {
      asked_[command.id] = {{command.id, size_bytes}, Buffer(size_bytes)};
    }
  }

  nvme::tcp::Checked<std::byte*> place_data(const nvme::tcp::DataPdu& pdu,
                                            std::uint32_t data_bytes) override {
    Asked& asked = asked_[pdu.tag];
    return nvme::tcp::check_data(pdu, data_bytes, asked).map([&] {
      return asked.data.data() + pdu.offset_bytes;
    });
  }

  void on_data(const nvme::tcp::DataPdu& pdu, bool intact) override {
    Asked& asked = asked_.at(pdu.tag);
    asked.received_bytes += pdu.length_bytes;
    record("data", bytes_of(pdu), asked.data, intact);
  }

  void on_terminated(const nvme::tcp::TerminationPdu& pdu) override {
    record("terminated", bytes_of(pdu));
  }

  void on_fault(const nvme::tcp::Fault& fault, Bytes header) override {
    require_clean(fault.why);
    record("fault", bytes_of_text(fault.why));
    Buffer answer(nvme::tcp::kMaxEncodedBytes);
    nvme::tcp::Format::encode_termination(answer.data(), fault, header);
  }

  std::string events_;
  std::map<std::uint16_t, Asked> asked_;
};

}  // namespace

void fuzz_pdus(Input& input) {
  std::array<std::size_t, 4> read_sizes{};
  for (std::size_t& size_bytes : read_sizes) size_bytes = 1 + input.below(input.flip() ? 9000 : 80);
  PduWriter writer(input);
  Buffer stream = writer.init_request();
  const auto send = [&](const Buffer& pdu) { stream.insert(stream.end(), pdu.begin(), pdu.end()); };
  for (std::uint16_t id = 0; !input.empty() && stream.size() < 400 * kKiB; ++id) {
    // Writes of the largest blocks are received in place.
    NvmeCommand made = io_command(input, kMiB, input.below(8) == 1 ? 64 * kKiB : 512);
    made.command.id = id;
    for (std::size_t i = 0; i < made.data.size(); i += 61) made.data[i] = std::byte(i + id);
    const Bytes data = made.data;
    if (data.size() <= nvme::kMaxInCapsuleBytes && !input.flip()) {
      send(writer.capsule(made.command, data));
      continue;
    }
    send(writer.capsule(made.command, {}));
    const std::size_t cut =
        input.flip() && !data.empty() ? input.below(std::min<std::size_t>(data.size(), 65536)) : 0;
    if (cut != 0) send(writer.data(id, id, 0, data.first(cut), false));
    if (!data.empty()) send(writer.data(id, id, cut, data.subspan(cut), true));
  }
  require(PduRecorder().receive(stream, read_sizes) ==
              PduRecorder().receive(stream, std::array{SIZE_MAX}),
          "the sizes of reads change nothing");
}

}  // namespace farblock::fuzz
