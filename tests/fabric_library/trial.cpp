// Drives both ends of a trial from one thread.
#include <thread>

#include "trial.h"

#include "fabric/fixture.h"
#include "os/clock.h"

namespace farblock::fabric {
namespace {

using namespace std::chrono_literals;
using test::must;

std::size_t total_bytes(const Trial& trial) {
  std::size_t total = 1;
  for (const Step& step : trial.steps) total += step.size_bytes;
  return total;
}

class Run {
 public:
  Run(const Trial& trial, const Domain& initiator, const Domain& owner)
      : trial_(trial),
        region_(make_region(owner)),
        remote_(region_.remote()),
        buffers_(must(initiator.allocate(total_bytes(trial), Access::kRead))),
        messages_(must(owner.allocate(total_bytes(trial)))),
        model_(trial.steps, bytes_in(region_)),
        initiator_(initiator),
        owner_(owner) {
    std::size_t start = 0;
    for (const Step& step : trial.steps)
      starts_.push_back(std::exchange(start, start + step.size_bytes));
  }

  std::string play(const std::string& address) {
    connect(address);
    for (std::size_t index = 0; index <= trial_.steps.size(); ++index) {
      if (index == trial_.fault_before) cause_fault();
      if (index == trial_.steps.size() || !post(index + 1)) break;
      poll(trial_.steps[index].polls);
    }
    if (!near_.closed) near_->close();
    poll_until([this] { return near_.closed && (far_.closed || !owner_.worker); });
    model_.memory_is_safe();
    for (int round = 0; round < 3; ++round) poll(3);

    const bool flawless = trial_.fault <= Trial::kInitiatorCloses;
    model_.require(!flawless || !(near_.error || far_.error), 0, "a close is no error");
    model_.require(!owner_.worker || far_.completions.size() == receives_, 0, "receives end once");
    model_.require(wrong_key_at_ == 0 || model_.failed(wrong_key_at_), wrong_key_at_,
                   "a wrong key fails");
    model_.conclude(flawless);
    if (model_.violation.empty() || !near_.error) return model_.violation;
    return model_.violation + "; " + near_.error->message;
  }

 private:
  Region make_region(const Domain& domain) {
    if (trial_.memory == Trial::kAllocated) {
      return must(domain.allocate(kRegionBytes, Access::kReadWrite));
    }
    if (trial_.memory == Trial::kFile) {
      return must(domain.map_file(scratch_.path("region"), kRegionBytes, Access::kReadWrite));
    }
    heap_.resize(kRegionBytes);
    return must(domain.register_memory(heap_, {.access = Access::kReadWrite}));
  }

  [[nodiscard]] bool ends_on_any_failure() const { return trial_.steps.size() % 2 == 0; }

  void connect(const std::string& address) {
    const auto on_request = [this](Request request) { (void)request.accept(far_); };
    const Listener listener = owner_.listen(address, {.on_request = on_request, .timeout = 30s});
    ConnectOptions options{.endpoint = {.depth = trial_.depth}, .timeout = 30s};
    options.endpoint.end_on_any_failure = ends_on_any_failure();
    if (trial_.fault == Trial::kOwnerStalls) options.endpoint.timeout = 20ms;
    near_.endpoint = must(initiator_.worker->connect(listener.address(), near_, options));
    poll_until([this] { return near_.closed || (near_.connected && far_.connected); });

    near_.after_completion = [this](const Completion& done) { model_.completed(done); };
    far_.after_immediate = [this] {
      model_.immediate_arrived(far_.immediates.back().value, far_.immediates.back().size_bytes);
    };
    far_.after_completion = [this](const Completion& done) {
      if (done.status != Errc::kOk) return;
      model_.message_arrived(done.context,
                             {messages_.data() + starts_[done.context - 1], done.size_bytes});
    };
    for (std::size_t id = 1; id <= trial_.steps.size(); ++id) {
      if (trial_.steps[id - 1].kind != Step::kSend) continue;
      const Errc posted = far_->receive_tagged(id, UINT64_MAX, slice_for(id, messages_), id);
      model_.require(posted == Errc::kOk, id, "a receive is accepted");
      ++receives_;
    }
  }

  [[nodiscard]] Slice slice_for(std::size_t id, const Region& of) const {
    return of.slice(starts_[id - 1], trial_.steps[id - 1].size_bytes);
  }

  void cause_fault() {
    if (near_.closed || far_.closed) return;  // The short timeout has struck by itself.
    switch (trial_.fault) {
      case Trial::kInitiatorCloses: return near_->close();
      case Trial::kInitiatorAborts: return near_->abort();
      case Trial::kOwnerCloses: return far_->close();
      case Trial::kOwnerAborts: return far_->abort();
      case Trial::kOwnerVanishes: return owner_.worker.reset();
      case Trial::kOwnerStalls: stalled_ = true; return;
      case Trial::kRegionWithdrawn:
        withdrawing_ = true;
        if (!ends_on_any_failure()) model_.goes_on_after_failures();
        poll(0);
        return;
      case Trial::kWrongKey: key_is_wrong_ = true; return;
      default: return;
    }
  }

  /// False once the connection takes no more.
  bool post(std::size_t id) {
    const Step& step = trial_.steps[id - 1];
    const Slice whole = slice_for(id, buffers_);
    model_.prepare(id, {whole.data, whole.size_bytes});
    Errc code = Errc::kQueueFull;
    poll_until([&] {
      code = near_.closed ? Errc::kDisconnected : start(id, whole);
      return code != Errc::kQueueFull;
    });
    model_.require(code == Errc::kOk || code == Errc::kDisconnected, id, "a good post is accepted");
    if (code != Errc::kOk) return false;
    model_.posted(id, step.kind != Step::kSend || step.size_bytes <= near_->limits().inline_bytes);
    if (key_is_wrong_ && (step.writes() || step.kind == Step::kRead)) {
      key_is_wrong_ = false;
      wrong_key_at_ = id;
    }
    return true;
  }

  Errc start(std::size_t id, const Slice& whole) {
    const Step& step = trial_.steps[id - 1];
    const Post how{.context = id, .silent = step.silent, .fence = model_.needs_fence(id)};
    const std::size_t cut = whole.size_bytes / 3;
    const std::array pieces{Slice(whole.data, cut, whole.region),
                            Slice(whole.data + cut, whole.size_bytes - cut, whole.region)};
    const Slices data = id % 2 == 0 ? Slices(pieces) : Slices(whole);
    RemoteRegion region = remote_;
    if (key_is_wrong_) ++region.key.secret;
    const std::size_t offset = step.offset_bytes;
    if (step.batched) {
      // Out of order, and with a pair of neighbours that can be joined.
      const auto range = [&](std::size_t from, std::size_t to) {
        return BatchRange{{whole.data + from, to - from, whole.region}, &region, offset + from};
      };
      const std::array ranges{range(2 * cut, whole.size_bytes), range(cut / 2, cut),
                              range(cut, 2 * cut), range(0, cut / 2)};
      return step.writes() ? near_->write_batch(ranges, how) : near_->read_batch(ranges, how);
    }
    const std::uint64_t bit = std::uint64_t{1} << id;
    const std::uint64_t before = model_.bits_before(id);
    switch (step.kind) {
      case Step::kWrite: return near_->write(data, region, offset, how);
      case Step::kWriteImmediate: return near_->write_with_immediate(data, region, offset, id, how);
      case Step::kRead: return near_->read(data, region, offset, how);
      case Step::kAtomic:
        return near_->atomic_write(id * 0x0101010101010101, remote_, kDataBytes, how);
      case Step::kSend: return near_->send_tagged(id, data, how);
      case Step::kCompareSwap:
        return near_->compare_swap(remote_, kBitsOffsetBytes, before, before | bit, how);
      case Step::kFetchAdd: return near_->fetch_add(remote_, kBitsOffsetBytes, bit, how);
      default: break;
    }
    if (step.kind == Step::kFlush || !remote_.persistent) return near_->flush(how);
    return near_->flush_persistent(remote_, offset, step.size_bytes, how);
  }

  /// Whether anything happened.
  bool poll(int who) {
    bool worked = (who & 1) != 0 && initiator_.worker->poll();
    // A stalled owner comes back once the initiator has given up on it.
    stalled_ = stalled_ && !near_.error && !near_.closed;
    if ((who & 2) != 0 && owner_.worker && !stalled_) worked |= owner_.worker->poll();
    if (near_.endpoint != nullptr) model_.buffers_free(near_->finished());
    model_.look_at_words();
    if (far_.closed || (withdrawing_ && region_.withdraw() == Errc::kOk)) model_.memory_is_safe();
    return worked;
  }

  void poll_until(const std::function<bool()>& done) {
    const TimePoint deadline = os::now() + 60s;
    for (int idle = 0; !done(); idle = poll(3) ? 0 : idle + 1) {
      if (os::now() > deadline) throw std::runtime_error("a wait never ended");
      if (idle > 20) std::this_thread::sleep_for(200us);
    }
  }

  const Trial& trial_;
  test::Scratch scratch_;
  std::vector<std::byte> heap_;
  Region region_;
  RemoteRegion remote_;
  Region buffers_;
  Region messages_;
  std::vector<std::size_t> starts_;  // Of each step's range in those two.
  Model model_;
  Recorder near_;
  Recorder far_;
  Node initiator_;
  Node owner_;
  std::size_t receives_ = 0;
  std::size_t wrong_key_at_ = 0;
  bool key_is_wrong_ = false;
  bool stalled_ = false;
  bool withdrawing_ = false;
};

}  // namespace

std::string run_trial(const Trial& trial, const Domain& initiator, const Domain& owner,
                      const std::string& address) {
  return Run(trial, initiator, owner).play(address);
}

}  // namespace farblock::fabric
