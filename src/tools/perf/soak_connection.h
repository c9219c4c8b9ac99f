// One end of a soak connection. It sends headers and seeded data as tagged or active messages.
#pragma once

#include <array>
#include <vector>

#include "tools/perf/perf_connection.h"

namespace farblock::tools {

/// The header of a request or of its reply. Data follows a write's request and a read's reply.
struct SoakHeader {
  static constexpr std::uint64_t kNoWrongByte = UINT64_MAX;

  Le32 slot = 0;
  Le32 is_read = 0;
  Le64 size_bytes = 0;
  Le64 seed = 0;
  Le64 wrong_byte = kNoWrongByte;  // The offset of the first wrong byte that was received.
};
static_assert(sizeof(SoakHeader) == 32);

/// Has one slot for each request of the window. The two ends take turns to send on each slot.
class SoakConnection : public fabric::Handler {
 public:
  static std::size_t region_bytes(const PerfParams& params) {
    return 2 * buffer_bytes(params) * params.window;
  }
  static fabric::EndpointOptions endpoint_options(const PerfParams& params) {
    // A request posts a header and its data, and large data takes one more entry for its offer.
    return {.depth = 4 * params.window};
  }
  SoakConnection(const PerfParams& params, fabric::Region region, bool is_client);

 protected:
  void send(const SoakHeader& header);
  /// Called once the peer's header has arrived and its data is checked. The slot may be used again.
  virtual void on_header(const SoakHeader& header) = 0;
  /// Called when the peer has violated the protocol, just before the endpoint is aborted.
  virtual void on_violation(const Error& error) = 0;

  void on_connected(fabric::Endpoint& endpoint) override;

  const PerfParams params_;
  fabric::Endpoint* endpoint_ = nullptr;

 private:
  struct Slot {
    SoakHeader sent;
    SoakHeader received;
    unsigned sends = 0;  // How many have not completed.
    bool receiving = false;
    bool arrived = false;
  };

  struct Chunks {
    std::array<fabric::Slice, fabric::kMaxSlices> slices;
    std::size_t count = 0;
    [[nodiscard]] std::span<const fabric::Slice> list() const { return {slices.data(), count}; }
  };

  static std::size_t buffer_bytes(const PerfParams& params) {
    return round_up(params.size_bytes, 64);
  }
  [[nodiscard]] Chunks chunks_of(const SoakHeader& header, bool outgoing) const;
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override;
  void post_header_receive(std::uint64_t index);
  void receive_header(const SoakHeader& header, fabric::Message* message);
  void deliver(Slot& slot);
  void check(Errc posted);
  void abort_for_violation(std::string_view why);

  fabric::Region region_;
  bool is_client_;
  std::vector<Slot> slots_;
  std::vector<SoakHeader> header_buffers_;  // The receive buffers for tagged headers.
};

}  // namespace farblock::tools
