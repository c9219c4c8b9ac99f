#include "tools/perf/perf_connection.h"

#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::tools {
namespace {

using enum PerfOperation;

constexpr std::uint64_t kTag = 1;

}  // namespace

Result<PerfParams> PerfParams::parse(Bytes bytes) {
  const auto params = take<PerfParams>(bytes);
  if (!params || params->magic != kMagic) {
    return fail(Errc::kProtocol, "this is a server for `farblock perf` of version {}", version());
  }
  const bool soak_is_right =
      params->chunk_bytes > 0 && (params->operation == kTagged || params->operation == kActive);
  if (params->kind > kSoak || params->operation > kPersistentFlush || params->window == 0 ||
      params->window > kMaxPerfWindow || params->size_bytes == 0 ||
      params->size_bytes > kMaxPerfBytes || (params->kind == kSoak && !soak_is_right)) {
    return fail(Errc::kProtocol, "this server does not know the test that was asked for");
  }
  return *params;
}

Result<std::unique_ptr<fabric::Worker>> open_perf_worker(const PerfSettings& settings,
                                                         const std::string& address) {
  if (settings.cpu) FARBLOCK_TRY(os::pin_this_thread(*settings.cpu));
  const auto domain = fabric::Domain::open(address, settings.fabric);
  FARBLOCK_TRY(domain);
  return fabric::Worker::create(*domain);
}

PerfConnection::PerfConnection(const PerfParams& params, fabric::Region region)
    : params_(params),
      region_(std::move(region)),
      incoming_(region_.slice(0, params.size_bytes)),
      outgoing_(region_.slice(half_bytes(params), params.size_bytes)),
      watches_memory_(params.kind == PerfParams::kLatency &&
                      (params.operation == kWrite || params.operation == kAtomicWrite)),
      watched_(incoming_.data + (params.operation == kWrite ? params.size_bytes - 1 : 0)) {
  // Untouched pages would all be the kernel's one page of zeros, which is always in the cache.
  std::memset(incoming_.data, 0, incoming_.size_bytes);
  std::memset(outgoing_.data, 0xa5, outgoing_.size_bytes);
}

Errc PerfConnection::post(bool silent) {
  const Errc code = start({.silent = silent});
  if (code == Errc::kOk) ++posted_;
  return code;
}

Errc PerfConnection::start(fabric::Post how) {
  switch (params_.operation) {
    case kSend: return endpoint_->send(outgoing_, how);
    case kTagged: return endpoint_->send_tagged(kTag, outgoing_, how);
    case kActive: return endpoint_->send_active({}, outgoing_, how);
    case kWrite:
      if (watches_memory_) {
        outgoing_.data[outgoing_.size_bytes - 1] = static_cast<std::byte>(posted_ + 1);
      }
      return endpoint_->write(outgoing_, remote_, 0, how);
    case kWriteImmediate: return endpoint_->write_with_immediate(outgoing_, remote_, 0, 0, how);
    case kAtomicWrite: return endpoint_->atomic_write(posted_ + 1, remote_, 0, how);
    case kRead: return endpoint_->read(incoming_, remote_, half_bytes(params_), how);
    // These two are never silent, because their results are their purpose.
    case kCompareSwap: return endpoint_->compare_swap(remote_, 0, posted_, posted_ + 1);
    case kFetchAdd: return endpoint_->fetch_add(remote_, 0, 1);
    case kReadBatch: return batches_->post(*endpoint_, true, how);
    case kWriteBatch:
      if (params_.kind == PerfParams::kBandwidth) return batches_->post(*endpoint_, false, how);
      break;
    case kFlush:
    case kPersistentFlush: break;
  }
  if (!flush_is_due_) {
    const Errc written = batches_ ? batches_->post(*endpoint_, false, {.silent = true})
                                  : endpoint_->write(outgoing_, remote_, 0, {.silent = true});
    if (written != Errc::kOk) return written;
  }
  const Errc flushed = params_.operation != kPersistentFlush
                           ? endpoint_->flush(how)
                           : endpoint_->flush_persistent(remote_, 0, params_.size_bytes, how);
  flush_is_due_ = flushed != Errc::kOk;
  return flushed;
}

void PerfConnection::post_receives() {
  if (params_.operation != kSend && params_.operation != kTagged) return;
  for (; receives_ <= arrivals_ + params_.window; ++receives_) {
    const Errc code = params_.operation == kSend
                          ? endpoint_->receive(incoming_)
                          : endpoint_->receive_tagged(kTag, UINT64_MAX, incoming_);
    if (code != Errc::kOk) return;
  }
}

Errc PerfConnection::send_count(std::uint64_t count) {
  return endpoint_->send_active(bytes_of(Le64(count)), {}, {.silent = true});
}

void PerfConnection::on_completion(fabric::Endpoint& /*endpoint*/,
                                   const fabric::Completion& completion) {
  if (completion.status != Errc::kOk) return;
  if (completion.operation == fabric::Operation::kReceive) return arrive();
  ++completions_;
}

void PerfConnection::on_message(fabric::Endpoint& endpoint, fabric::Message& message) {
  Bytes header = message.header();
  if (const auto count = take<Le64>(header)) return on_count(*count);
  if (message.is_inline()) return arrive();
  if (message.accept(incoming_) != Errc::kOk) endpoint.abort();
}

void PerfConnection::on_immediate(fabric::Endpoint& /*endpoint*/, std::uint32_t /*immediate*/,
                                  std::size_t /*size_bytes*/) {
  arrive();
}

}  // namespace farblock::tools
