// Lists and resizes volumes, with control steps that need no session.
#include "farblock/disk.h"
#include "initiator/native/control_connection.h"
#include "initiator/native/volume_list.h"
#include "initiator/recovery/path_selector.h"
#include "initiator/session_config.h"
#include "os/error.h"
#include "protocol/native/listing.h"

namespace farblock {
namespace {

using initiator::VolumeList;
using initiator::native::ControlConnection;
using protocol::Control;
using protocol::Step;
using protocol::VolumeDescriptor;

// A faulty target could otherwise keep a listing going for ever.
constexpr std::size_t kMaxListedVolumes = std::size_t{1} << 20;

/// A ControlConnection with its own worker, on which each call blocks.
class BlockingControlClient final : private ControlConnection::Events {
 public:
  BlockingControlClient(const DiskOptions& options, std::unique_ptr<fabric::Worker> worker)
      : options_(options), connection_(*worker), worker_(std::move(worker)) {}
  ~BlockingControlClient() {
    if (connection_.endpoint() == nullptr || failure_) return;
    connection_.endpoint()->close();
    static_cast<void>(wait_for([] { return false; }, std::chrono::milliseconds(250)));
  }

  Result<> connect(const std::string& target, Duration timeout) {
    FARBLOCK_TRY(connection_.connect(
        target, {options_.key, timeout, options_.control_timeout, options_.control_timeout},
        *this));
    return wait_for([this] { return connected_; }, Duration::max());  // The fabric times it out.
  }

  Result<Control> call(const Control& request, std::optional<Duration> timeout = std::nullopt) {
    if (failure_) return fail(*failure_);
    FARBLOCK_TRY(assign(sequence_, connection_.send(request)));
    reply_.reset();
    FARBLOCK_TRY(wait_for([this] { return reply_.has_value(); },
                          timeout.value_or(options_.control_timeout)));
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

  void on_connected(std::uint64_t /*target_features*/) override { connected_ = true; }
  void on_message(const Control& message) override {
    if (message.sequence == sequence_) reply_ = message;
  }
  void on_failure(const Error& error) override {
    if (!failure_) failure_ = error;
  }

  const DiskOptions& options_;
  ControlConnection connection_;
  bool connected_ = false;
  std::uint32_t sequence_ = 0;
  std::optional<Control> reply_;
  std::optional<Error> failure_;
  std::unique_ptr<fabric::Worker> worker_;  // Destroyed first: its operations point into the above.
};

/// Runs `steps` on the first target that answers.
template <typename T, typename Steps>
Result<T> run_command(const std::vector<std::string>& addresses, const DiskOptions& options,
                      std::string_view verb, const Steps& steps) {
  const auto config = initiator::make_session_config(addresses, options);
  FARBLOCK_TRY(config);
  const auto domain = initiator::open_domain(*config);
  FARBLOCK_TRY(domain);
  initiator::PathSelector paths(config->addresses);
  for (; !paths.all_failed(); paths.select_next()) {
    auto worker = fabric::Worker::create(*domain);
    FARBLOCK_TRY(worker);
    BlockingControlClient client(config->disk, std::move(*worker));
    const initiator::DiskAddress& address = paths.current();
    const auto connected =
        client.connect(address.target, paths.connect_timeout(config->disk.control_timeout));
    Result<T> done = connected ? steps(client, address) : fail(connected.error());
    if (done) return done;
    const Failure failure = fail(done.error(), "cannot {} {}", verb, address.to_string());
    if (connected && !initiator::is_unreachable(done.error().code)) return failure;
    paths.note_failure(failure.value());
  }
  return fail(paths.failures().value_or(Error{}));
}

VolumeInfo volume_info(std::string name, const VolumeDescriptor& descriptor) {
  return {std::move(name),
          descriptor.size_bytes,
          descriptor.block_size_bytes,
          (descriptor.flags & VolumeDescriptor::kReadOnly) != 0,
          (descriptor.flags & VolumeDescriptor::kShared) != 0,
          (descriptor.flags & VolumeDescriptor::kInRam) != 0};
}

Result<VolumeInfo> volume_in(const Result<Control>& reply) {
  FARBLOCK_TRY(reply);
  const auto descriptor = reply->body_as<VolumeDescriptor>().value_or(VolumeDescriptor{});
  FARBLOCK_TRY(protocol::check(descriptor));
  return volume_info(protocol::is_volume_name(reply->text) ? reply->text : "", descriptor);
}

// Lists the volumes that come after `after`, to the end or to the page that reaches `until`.
Result<VolumeList> list_pages(BlockingControlClient& client, bool with_nvme, std::string after,
                              const std::string& until) {
  VolumeList list;
  while (list.volumes.size() < kMaxListedVolumes) {
    Control request{.step = Step::kList, .text = after};
    if (with_nvme) request.set_body(protocol::ListRequest{protocol::ListRequest::kWithNvme, 0});
    const auto reply = client.call(request);
    FARBLOCK_TRY(reply);
    const auto page = protocol::Listing::parse(*reply, after);
    FARBLOCK_TRY(page);
    list.nvme_listeners = page->nvme_listeners;
    for (const auto& listed : page->volumes) {
      list.volumes.push_back(volume_info(listed.name, listed.descriptor));
      if (!listed.nqn.empty()) list.nqns[listed.name] = listed.nqn;
      after = listed.name;
    }
    if (!page->more || (!until.empty() && after >= until)) return list;
  }
  return fail(Errc::kProtocol, "the target lists more than {} volumes", kMaxListedVolumes);
}

Result<VolumeList> list_one(BlockingControlClient& client, bool with_nvme,
                            const std::string& name) {
  const auto volume = volume_in(client.call({.step = Step::kQuery, .text = name}));
  FARBLOCK_TRY(volume);
  Result<VolumeList> list;
  // Only a page of the listing has the NQN.
  if (with_nvme) list = list_pages(client, true, name.substr(0, name.size() - 1), name);
  if (list) list->volumes = {*volume};
  return list;
}

Result<VolumeList> run_list(const std::vector<std::string>& addresses, const DiskOptions& options,
                            bool with_nvme) {
  const auto steps = [&](BlockingControlClient& client, const initiator::DiskAddress& address) {
    Result<VolumeList> list = address.volume.empty() ? list_pages(client, with_nvme, "", "")
                                                     : list_one(client, with_nvme, address.volume);
    if (list) list->target = address.target;
    return list;
  };
  return run_command<VolumeList>(addresses, options, "list", steps);
}

}  // namespace

Result<VolumeList> initiator::list_volumes_with_nvme(const std::vector<std::string>& addresses,
                                                     const DiskOptions& options) {
  return run_list(addresses, options, true);
}

Result<std::vector<VolumeInfo>> list_volumes(const std::vector<std::string>& addresses,
                                             const DiskOptions& options) {
  auto list = run_list(addresses, options, false);
  FARBLOCK_TRY(list);
  return std::move(list->volumes);
}

Result<VolumeInfo> resize_volume(const std::vector<std::string>& addresses,
                                 std::uint64_t size_bytes, const DiskOptions& options) {
  const Duration timeout =
      options.io_timeout.count() == 0
          ? Duration::max()
          : std::min<std::chrono::milliseconds>(options.io_timeout, std::chrono::years(10));
  const auto resize = [&](BlockingControlClient& client,
                          const initiator::DiskAddress& address) -> Result<VolumeInfo> {
    const auto before = volume_in(client.call({.step = Step::kQuery, .text = address.volume}));
    FARBLOCK_TRY(before);
    Control request{.step = Step::kResize};
    request.set_body(protocol::Resize{size_bytes});
    auto grown = volume_in(client.call(request, timeout));
    if (grown) grown->name = before->name;
    return grown;
  };
  return run_command<VolumeInfo>(addresses, options, "resize", resize);
}

}  // namespace farblock
