// A peer that a test drives message by message, so that it can send what no real one would.
#pragma once

#include <deque>
#include <optional>

#include "farblock/fabric.h"
#include "protocol/native/control.h"
#include "protocol/native/io.h"
#include "protocol/native/listing.h"
#include "rig.h"

namespace farblock::test {

using protocol::Control;
using protocol::Role;
using protocol::Step;

inline protocol::Hello hello(Role role, std::uint64_t session = 0, std::uint32_t depth = 0) {
  return {.role = static_cast<std::uint16_t>(role), .session = session, .depth = depth};
}

// One end of a connection, which the test drives message by message.
class Wire final : public fabric::Handler {
 public:
  explicit Wire(fabric::Worker& worker) : worker_(worker) {}

  bool pump(const std::function<bool()>& done) {
    return eventually([&] {
      while (worker_.poll()) continue;
      return done();
    });
  }

  void send(Bytes header, Bytes payload = {}) {
    if (endpoint == nullptr) throw std::runtime_error("the connection has ended");
    const Data& kept = sent_.emplace_back(payload.begin(), payload.end());
    ASSERT_OK(endpoint->send_active(header, fabric::Slice(kept.data(), kept.size())));
    worker_.submit();
  }
  void send(const Control& message) { send(bytes_of(message.head()), message.payload()); }

  Control next_control() {
    const auto [header, payload] = receive();
    return must(Control::parse(header, payload));
  }

  template <typename T>
  T next_header() {
    const Data header = receive().first;
    Bytes bytes = header;
    return take<T>(bytes).value();
  }

  Result<Control> ask(const Control& request) {
    send(request);
    Control reply = next_control();
    if (reply.status != Errc::kOk) return fail(Error{reply.status, reply.text});
    return reply;
  }

  bool ends() {
    return pump([&] { return endpoint == nullptr; });
  }

  fabric::Endpoint* endpoint = nullptr;
  std::optional<Error> error;
  std::optional<Errc> last_status;  ///< Of the last read.

 private:
  std::pair<Data, Data> receive() {
    pump([&] { return !received_.empty() || endpoint == nullptr; });
    if (received_.empty()) throw std::runtime_error("no message came");
    auto message = std::move(received_.front());
    received_.pop_front();
    return message;
  }

  void on_message(fabric::Endpoint& /*endpoint*/, fabric::Message& message) override {
    received_.emplace_back(Data(message.header().begin(), message.header().end()),
                           Data(message.payload().begin(), message.payload().end()));
  }
  void on_completion(fabric::Endpoint& /*endpoint*/, const fabric::Completion& done) override {
    if (done.operation == fabric::Operation::kRead) last_status = done.status;
  }
  void on_error(fabric::Endpoint& /*endpoint*/, const Error& cause) override { error = cause; }
  void on_closed(fabric::Endpoint& /*endpoint*/) override { endpoint = nullptr; }

  fabric::Worker& worker_;
  std::deque<Data> sent_;
  std::deque<std::pair<Data, Data>> received_;
};

class RawPeer : public OnEachTransport {
 protected:
  std::string listen = GetParam() == "shm" ? "shm:" + scratch.path("t.sock") : GetParam();
  fabric::Domain domain = must(fabric::Domain::open(listen));
  std::deque<Wire> wires;
  std::unique_ptr<fabric::Worker> worker = must(fabric::Worker::create(domain));
};

class RawInitiator : public RawPeer {
 protected:
  Wire& connect(Bytes greeting) {
    Wire& wire = wires.emplace_back(*worker);
    wire.endpoint = must(worker->connect(settings.listen[0], wire,
                                         {.endpoint = {.private_data = greeting}, .key = key}));
    wire.pump([&] { return wire.endpoint == nullptr || wire.endpoint->connected(); });
    return wire;
  }

  Result<> greet(Bytes greeting) {
    const Wire& wire = connect(greeting);
    if (wire.error) return fail(*wire.error);
    return {};
  }

  Wire& control_link() { return connect(bytes_of(hello(Role::kControl))); }

  static Control attach_request(std::uint32_t flags, const std::string& name = "raw",
                                std::uint64_t generation = 0) {
    Control request{.step = Step::kAttach, .text = name};
    request.set_body(protocol::Attach{1, generation, flags, 0});
    return request;
  }

  struct Attachment {
    Wire& control;
    std::uint64_t session;
    std::uint64_t generation;
  };

  Result<Attachment> attach_to(const std::string& volume, const Control& request) {
    Wire& control = control_link();
    if (control.error) return fail(*control.error);
    FARBLOCK_TRY(control.ask({.step = Step::kQuery, .text = volume}));
    const auto reply = control.ask(request);
    FARBLOCK_TRY(reply);
    const auto attached = reply->body_as<protocol::Attached>().value();
    return Attachment{control, attached.session, attached.generation};
  }

  std::uint64_t attach(std::uint32_t flags = protocol::Attach::kWrite) {
    return must(attach_to("", attach_request(flags))).session;
  }

  static Result<Control> resize(Wire& control, std::uint64_t size_bytes) {
    Control request{.step = Step::kResize};
    request.set_body(protocol::Resize{size_bytes});
    return control.ask(request);
  }

  // The names, page by page.
  std::vector<std::string> list() {
    Wire& control = control_link();
    std::vector<std::string> names;
    for (bool more = true; more;) {
      const std::string last = names.empty() ? "" : names.back();
      const auto page = must(
          protocol::Listing::parse(must(control.ask({.step = Step::kList, .text = last})), last));
      for (const protocol::ListEntry& volume : page.volumes) names.push_back(volume.name);
      more = page.more;
    }
    return names;
  }

  // With `memory` as its region 0.
  Wire& open_queue(std::uint64_t session, std::uint32_t depth = 4) {
    Wire& queue = connect(bytes_of(hello(Role::kQueue, session, depth)));
    queue.send(bytes_of(protocol::RegionBinding{.descriptor = memory.remote().serialize()}));
    return queue;
  }

  struct OneSegment {
    protocol::Request request;
    protocol::Segment segment;
  };

  static OneSegment request(block::Op kind, protocol::Segment segment = {0, kBlock, 0}) {
    return {{kind, 0, 1, 9, 0, kBlock}, segment};
  }

  static Errc result_of(Wire& queue, const OneSegment& message, Bytes payload = {}) {
    queue.send(bytes_of(message), payload);
    return errc_from_wire(queue.next_header<protocol::Response>().status);
  }

  std::optional<Key> key;  ///< For the next connections.
  fabric::Region memory = must(domain.allocate(kBlock, fabric::Access::kReadWrite));
};

}  // namespace farblock::test
