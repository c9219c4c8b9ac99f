// One end of a fabric connection, which posts what the input says and forges frames besides. It
// holds its endpoint to the fabric's contract.
#pragma once

#include <deque>
#include <map>

#include "fuzz/host.h"
#include "fuzz/wire.h"

namespace farblock::fuzz {

class Party final : public fabric::Handler {
 public:
  Party(Input& input, Host& own, const Host& peer, Wire& wire)
      : host(own), input_(input), peer_(peer), wire_(wire) {}

  fabric::EndpointOptions options();
  /// Asks for the keys of all its peer's regions.
  void prepare();
  /// Something that a correct program might do.
  void post();
  /// Sends a frame past its own core, which may not care for the answer.
  void forge();

  Host& host;
  fabric::Endpoint* endpoint = nullptr;  ///< Null once it has closed.
  bool connected = false;

 private:
  void on_connected(fabric::Endpoint& /*endpoint*/) override { connected = true; }
  void on_completion(fabric::Endpoint& /*endpoint*/, const fabric::Completion& completion) override;
  void on_message(fabric::Endpoint& /*endpoint*/, fabric::Message& message) override;
  void on_error(fabric::Endpoint& /*endpoint*/, const Error& error) override;
  void on_closed(fabric::Endpoint& /*endpoint*/) override;

  std::size_t some_size();
  Errc start(std::uint64_t context);
  void borrow(const fabric::RemoteRegion& region);

  Input& input_;
  const Host& peer_;
  Wire& wire_;
  std::uint64_t last_context_ = 0;
  // Of each unfinished operation. Its buffer is freed when it ends, so that a late touch is seen.
  std::map<std::uint64_t, Buffer> buffers_;
  std::deque<Buffer> rkeys_;  // Forged. The link borrows them.
};

}  // namespace farblock::fuzz
