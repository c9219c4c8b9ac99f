// Listing and resizing: control steps that need no session.
#include <list>

#include "farblock/disk.h"
#include "initiator/recovery/path_selector.h"
#include "initiator/session_config.h"
#include "os/error.h"
#include "protocol/native/listing.h"

namespace farblock {
namespace {

using protocol::Control;
using protocol::Step;
using protocol::VolumeDescriptor;

// A target that lists more is not to be followed for ever.
constexpr std::size_t kMaxListedVolumes = std::size_t{1} << 20;

/// A control connection on which each call blocks.
class Errand final : private fabric::Handler {
 public:
  Errand(const DiskOptions& options, std::unique_ptr<fabric::Worker> worker)
      : options_(options), worker_(std::move(worker)) {}
  ~Errand() override {
    if (endpoint_ == nullptr || failure_) return;
    endpoint_->close();
    static_cast<void>(wait_for([] { return false; }, std::chrono::milliseconds(250)));
  }

  Result<> connect(const std::string& target, Duration timeout) {
    protocol::Hello hello;
    hello.role = static_cast<std::uint16_t>(protocol::Role::kControl);
    fabric::ConnectOptions options;
    options.timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout);
    options.key = options_.key;
    options.endpoint.private_data = bytes_of(hello);
    options.endpoint.depth = 8;
    options.endpoint.timeout = options.endpoint.keep_alive = options_.control_timeout;
    const auto endpoint = worker_->connect(target, *this, options);
    FARBLOCK_TRY(endpoint);
    endpoint_ = *endpoint;
    return wait_for([this] { return connected_; }, Duration::max());  // The fabric's deadline.
  }

  Result<Control> ask(Control request) { return ask(std::move(request), options_.control_timeout); }

  Result<Control> ask(Control request, Duration timeout) {
    if (failure_) return fail(*failure_);
    request.sequence = ++sequence_;
    reply_.reset();
    const std::vector<std::byte>& payload = payloads_.emplace_back(request.payload());
    const Errc sent = endpoint_->send_active(bytes_of(request.head()),
                                             fabric::Slice(payload.data(), payload.size()), {});
    if (sent != Errc::kOk) {
      return fail(sent, "cannot send the {}: {}", name_of(request.step), describe(sent));
    }
    FARBLOCK_TRY(wait_for([this] { return reply_.has_value(); }, timeout));
    Control reply = std::move(reply_).value_or(Control{});
    if (reply.status != Errc::kOk) return fail(Error{reply.status, printable(reply.text)});
    if (reply.step == request.step) return reply;
    return fail(Errc::kProtocol, "the target answered the {} as a {}", name_of(request.step),
                name_of(reply.step));
  }

 private:
  template <typename Done>
  Result<> wait_for(const Done& done, Duration timeout) {
    const TimePoint deadline = after(os::now(), timeout);
    while (!done()) {
      if (failure_) return fail(*failure_);
      const Duration left = deadline - os::now();
      if (left <= Duration::zero()) {
        return fail(Errc::kTimedOut, "the target did not answer within {:g} s",
                    in_seconds(timeout));
      }
      worker_->wait(std::min<Duration>(left, std::chrono::seconds(1)));
    }
    return {};
  }

  void on_connected(fabric::Endpoint& endpoint) override {
    const auto hello = protocol::parse_hello(endpoint.peer_data());
    connected_ = hello.has_value();
    if (!hello) on_error(endpoint, hello.error());
  }
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override {
    auto reply = Control::parse(message.header(), message.payload());
    if (!reply) return on_error(endpoint, reply.error());
    if (reply->sequence == sequence_) reply_ = std::move(*reply);
  }
  void on_error(fabric::Endpoint& /*endpoint*/, const Error& error) override {
    if (!failure_) failure_ = error;
  }
  void on_closed(fabric::Endpoint& endpoint) override {
    on_error(endpoint, {Errc::kDisconnected, "the target closed the connection"});
    endpoint_ = nullptr;
  }

  const DiskOptions& options_;
  fabric::Endpoint* endpoint_ = nullptr;
  bool connected_ = false;
  std::uint32_t sequence_ = 0;
  std::list<std::vector<std::byte>> payloads_;
  std::optional<Control> reply_;
  std::optional<Error> failure_;
  std::unique_ptr<fabric::Worker> worker_;  // Goes first: its operations point into the above.
};

/// Runs `steps` on the first target that answers.
template <typename T, typename Steps>
Result<T> run_errand(const std::vector<std::string>& addresses, const DiskOptions& options,
                     std::string_view verb, const Steps& steps) {
  const auto config = initiator::make_session_config(addresses, options);
  FARBLOCK_TRY(config);
  const auto domain = initiator::open_domain(*config);
  FARBLOCK_TRY(domain);
  initiator::PathSelector paths(config->addresses);
  for (; !paths.all_failed(); paths.move_on()) {
    auto worker = fabric::Worker::create(*domain);
    FARBLOCK_TRY(worker);
    Errand errand(config->disk, std::move(*worker));
    const initiator::DiskAddress& address = paths.current();
    const auto connected =
        errand.connect(address.target, paths.connect_timeout(config->disk.control_timeout));
    Result<T> done = connected ? steps(errand, address.volume) : fail(connected.error());
    if (done) return done;
    const Failure failure = fail(done.error(), "cannot {} {}", verb, address.to_string());
    if (connected && !initiator::is_absence(done.error().code)) return failure;
    paths.note_failure(failure.value());
  }
  return fail(paths.failures().value_or(Error{}));
}

VolumeInfo volume_info(std::string name, const VolumeDescriptor& facts) {
  return {std::move(name),
          facts.size_bytes,
          facts.block_size_bytes,
          (facts.flags & VolumeDescriptor::kReadOnly) != 0,
          (facts.flags & VolumeDescriptor::kShared) != 0,
          (facts.flags & VolumeDescriptor::kInRam) != 0};
}

Result<VolumeInfo> volume_in(const Result<Control>& reply) {
  FARBLOCK_TRY(reply);
  const auto facts = reply->body_as<VolumeDescriptor>().value_or(VolumeDescriptor{});
  FARBLOCK_TRY(protocol::check(facts));
  return volume_info(protocol::is_volume_name(reply->text) ? reply->text : "", facts);
}

Result<std::vector<VolumeInfo>> list_on(Errand& errand, const std::string& volume) {
  std::vector<VolumeInfo> volumes;
  if (!volume.empty()) {
    const auto one = volume_in(errand.ask({.step = Step::kQuery, .text = volume}));
    FARBLOCK_TRY(one);
    return std::vector{*one};
  }
  while (volumes.size() < kMaxListedVolumes) {
    const std::string last = volumes.empty() ? "" : volumes.back().name;
    const auto reply = errand.ask({.step = Step::kList, .text = last});
    FARBLOCK_TRY(reply);
    const auto page = protocol::Listing::parse(*reply, last);
    FARBLOCK_TRY(page);
    for (const auto& listed : page->volumes)
      volumes.push_back(volume_info(listed.name, listed.facts));
    if (!page->more) return volumes;
  }
  return fail(Errc::kProtocol, "the target lists more than {} volumes", kMaxListedVolumes);
}

}  // namespace

Result<std::vector<VolumeInfo>> list_volumes(const std::vector<std::string>& addresses,
                                             const DiskOptions& options) {
  return run_errand<std::vector<VolumeInfo>>(addresses, options, "list", list_on);
}

Result<VolumeInfo> resize_volume(const std::vector<std::string>& addresses,
                                 std::uint64_t size_bytes, const DiskOptions& options) {
  const Duration timeout =
      options.io_timeout.count() == 0
          ? Duration::max()
          : std::min<std::chrono::milliseconds>(options.io_timeout, std::chrono::years(10));
  const auto resize = [&](Errand& errand, const std::string& volume) -> Result<VolumeInfo> {
    const auto before = volume_in(errand.ask({.step = Step::kQuery, .text = volume}));
    FARBLOCK_TRY(before);
    Control request{.step = Step::kResize};
    request.set_body(protocol::Resize{size_bytes});
    auto grown = volume_in(errand.ask(std::move(request), timeout));
    if (grown) grown->name = before->name;
    return grown;
  };
  return run_errand<VolumeInfo>(addresses, options, "resize", resize);
}

}  // namespace farblock
