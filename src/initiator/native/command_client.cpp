#include "initiator/native/command_client.h"

#include <algorithm>

#include "initiator/recovery/path_selector.h"
#include "initiator/session_config.h"
#include "os/error.h"
#include "protocol/native/pool.h"

namespace farblock::initiator::native {
namespace {

constexpr Duration kProgressCallbackInterval = std::chrono::milliseconds(200);

}  // namespace

CommandClient::~CommandClient() {
  if (connection_.endpoint() == nullptr || failure_) return;
  connection_.endpoint()->close();
  static_cast<void>(wait_for([] { return false; }, std::chrono::milliseconds(250)));
}

Result<> CommandClient::connect(const std::string& target, Duration timeout) {
  FARBLOCK_TRY(connection_.connect(
      target, {options_.key, timeout, options_.control_timeout, options_.control_timeout}, *this));
  return wait_for([this] { return connected_; }, Duration::max());  // The fabric times it out.
}

Result<protocol::Control> CommandClient::call(const protocol::Control& request,
                                              std::optional<Duration> timeout,
                                              const ProgressCallback& progress) {
  if (failure_) return fail(*failure_);
  FARBLOCK_TRY(assign(sequence_, connection_.send(request)));
  step_ = request.step;
  reply_.reset();
  worker_->submit();
  FARBLOCK_TRY(wait_for([this] { return reply_.has_value(); },
                        timeout.value_or(options_.control_timeout), progress));
  protocol::Control reply = std::move(reply_).value_or(protocol::Control{});
  if (reply.status != Errc::kOk) return fail(Error{reply.status, printable(reply.text)});
  if (reply.step == request.step) return reply;
  return fail(Errc::kProtocol, "the target answered the {} as a {}", name_of(request.step),
              name_of(reply.step));
}

Result<protocol::Listing> CommandClient::list(std::uint32_t flags, const std::string& text) {
  protocol::Control request{.step = protocol::Step::kList, .text = text};
  request.set_body(protocol::ListRequest{flags, 0});
  const auto reply = call(request);
  FARBLOCK_TRY(reply);
  const bool only_named = (flags & protocol::ListRequest::kOnlyNamed) != 0;
  return protocol::Listing::parse(*reply, only_named ? "" : text);
}

Result<> CommandClient::wait_for(const std::function<bool()>& done, Duration timeout,
                                 const ProgressCallback& progress) {
  heard_at_ = os::now();
  while (!done()) {
    if (failure_) return fail(*failure_);
    const Duration left = after(heard_at_, timeout) - os::now();
    if (left <= Duration::zero()) {
      // What has arrived while this process was stopped, or in the callback, counts.
      if (worker_->poll() && (done() || after(heard_at_, timeout) > os::now())) continue;
      return fail(Errc::kTimedOut, "the target did not answer within {:g} s", in_seconds(timeout));
    }
    if (progress && !progress(progress_)) return fail(Errc::kCancelled, "stopped waiting");
    worker_->wait(std::min(left, kProgressCallbackInterval));
  }
  return {};
}

void CommandClient::on_connected(std::uint64_t target_features) {
  connected_ = true;
  features_ = target_features;
}

void CommandClient::on_message(const protocol::Control& message) {
  if (!awaits_reply()) return;
  if (message.sequence == sequence_) {
    reply_ = message;
  } else if (message.step == protocol::Step::kProgress && protocol::is_pool_command(step_)) {
    const auto notice = message.body_as<protocol::ProgressNotice>();
    if (!notice) return;
    progress_ = {std::min(notice->done_bytes.get(), notice->total_bytes.get()),
                 notice->total_bytes};
    heard_at_ = os::now();
  }
}

void CommandClient::on_failure(const Error& error) {
  if (!failure_) failure_ = error;
}

Result<> run_command(const std::vector<std::string>& addresses, const DiskOptions& options,
                     std::string_view verb, const CommandSteps& steps, NextTarget next) {
  const auto config = make_session_config(addresses, options);
  FARBLOCK_TRY(config);
  const auto domain = open_domain(*config);
  FARBLOCK_TRY(domain);
  PathSelector paths(config->addresses);
  for (; !paths.all_failed(); paths.select_next()) {
    auto worker = fabric::Worker::create(*domain);
    FARBLOCK_TRY(worker);
    CommandClient client(config->disk, std::move(*worker));
    const DiskAddress& address = paths.current();
    const auto connected =
        client.connect(address.target, paths.connect_timeout(config->disk.control_timeout));
    const Result<> done = connected ? steps(client, address) : connected;
    if (done) return {};
    const Errc code = done.error().code;
    const Failure failure = fail(done.error(), "cannot {} {}", verb, address.to_string());
    const bool may_go_on = next == NextTarget::kIfUnreachable
                               ? is_unreachable(code)
                               : code == Errc::kRefused && !client.awaits_reply();
    if (connected && !may_go_on) return failure;
    paths.note_failure(failure.value());
  }
  return fail(paths.failures().value_or(Error{}));
}

}  // namespace farblock::initiator::native
