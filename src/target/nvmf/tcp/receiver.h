// Cuts a host's bytes into PDUs, and checks them. It makes no system call.
#pragma once

#include <sys/uio.h>

#include <array>
#include <optional>

#include "os/text/units.h"
#include "protocol/nvme/tcp_validation.h"

namespace farblock::target::nvmf::tcp {

/// Commands are delivered from a buffer that all of a worker's connections share, and only an
/// incomplete one is kept here. The data of an H2CData PDU is read straight to its destination.
/// Thread: its connection's.
class Receiver {
 public:
  static constexpr std::size_t kSharedBufferBytes = 256 * kKiB;

  /// Bytes are valid during the call. Any of these may call stop().
  class Events {
   public:
    virtual void on_initialized(const nvme::tcp::Format& format) = 0;
    /// `intact` is false if the digest of `data` is wrong.
    virtual void on_capsule(const nvme::Command& command, Bytes data, bool intact) = 0;
    /// Returns where the PDU's `data_bytes` belong. That must stay valid until on_data() or stop().
    virtual nvme::tcp::Checked<std::byte*> place_data(const nvme::tcp::DataPdu& pdu,
                                                      std::uint32_t data_bytes) = 0;
    virtual void on_data(const nvme::tcp::DataPdu& pdu, bool intact) = 0;
    /// This and the next are the last event.
    virtual void on_terminated(const nvme::tcp::TerminationPdu& pdu) = 0;
    virtual void on_fault(const nvme::tcp::Fault& fault, Bytes header) = 0;

   protected:
    ~Events() = default;
  };

  /// Where one read puts its bytes.
  struct ReadPlan {
    std::array<iovec, 2> iovecs;
    std::size_t count = 0;
    std::size_t size_bytes = 0;
  };

  /// Borrows both. The buffer has kSharedBufferBytes.
  Receiver(Events& events, std::byte* shared_buffer) : events_(events), buffer_(shared_buffer) {}

  [[nodiscard]] ReadPlan plan_read() const;
  /// Delivers what a read has put into the latest plan. Nothing else may use the buffer meanwhile.
  void consume(std::size_t size_bytes);
  /// No event follows, and nothing more may be read.
  void stop() { stopped_ = true; }
  [[nodiscard]] bool is_stopped() const { return stopped_; }

 private:
  bool take_pdu(Bytes& bytes);
  bool take_capsule(Bytes& bytes, const nvme::tcp::PduLayout& layout);
  bool take_data_head(Bytes& bytes, const nvme::tcp::PduLayout& layout);
  bool take_data_digest(Bytes& bytes);
  void count_data(std::size_t size_bytes);
  bool fail(const nvme::tcp::Fault& fault, Bytes pdu);

  Events& events_;
  std::byte* const buffer_;
  std::optional<nvme::tcp::Format> format_;
  bool stopped_ = false;
  unsigned bulk_pdus_ = 0;  // Large data counts as likely for this many more PDUs.

  bool in_data_pdu_ = false;  // The next three describe it.
  nvme::tcp::DataPdu data_pdu_;
  std::span<std::byte> unfilled_;
  std::uint32_t digest_ = 0;

  std::size_t kept_bytes_ = 0;
  // Left uninitialised, so that a quiet connection does not touch its pages.
  std::array<std::byte, nvme::tcp::kMaxCommandPduBytes> kept_;
};

}  // namespace farblock::target::nvmf::tcp
