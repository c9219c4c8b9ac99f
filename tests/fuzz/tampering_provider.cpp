// Links that damage, drop, reflect and replay frames.
#include "fuzz/tampering_provider.h"

#include <algorithm>
#include <deque>

#include "fabric/setup/providers.h"
#include "fuzz/targets.h"

namespace farblock::fuzz {
namespace {

using fabric::LinkEvents;

// Answers to replays are replayed in turn, which would multiply without end.
constexpr std::size_t kMaxFrames = 16;

struct StoredFrame {
  Buffer head;
  Buffer payload;
};

struct LinkEnd {
  LinkEvents* sink = nullptr;
  LinkEnd* peer = nullptr;
  std::deque<StoredFrame> arrived;
  std::vector<StoredFrame> sent;
  bool closed = false;
};

class TamperingWorker final : public fabric::ProviderWorker {
 public:
  explicit TamperingWorker(Input& input) : input_(input) {}

  Result<std::unique_ptr<fabric::ProviderListener>> listen(const fabric::ProviderAddress& /*place*/,
                                                           fabric::OnIncoming deliver) override {
    on_incoming_ = std::move(deliver);
    return std::unique_ptr<fabric::ProviderListener>(new NullListener);
  }

  Result<std::unique_ptr<fabric::Link>> connect(const fabric::ProviderAddress& /*place*/,
                                                const std::optional<os::IpAddress>& /*source*/,
                                                LinkEvents& sink) override {
    LinkEnd& near = ends_.emplace_back();
    near.sink = &sink;
    near.peer = &ends_.emplace_back();
    near.peer->peer = &near;
    on_incoming_(std::make_unique<Caller>(*near.peer));
    return std::unique_ptr<fabric::Link>(new TamperingLink(*this, near));
  }

  Result<std::unique_ptr<fabric::Link>> adopt(std::unique_ptr<fabric::Incoming> incoming,
                                              LinkEvents& sink) override {
    LinkEnd& end = static_cast<Caller&>(*incoming).end;
    end.sink = &sink;
    return std::unique_ptr<fabric::Link>(new TamperingLink(*this, end));
  }

  bool poll() override {
    bool worked = false;
    for (LinkEnd& end : ends_) {
      if (end.sink == nullptr || (end.arrived.empty() && !end.closed && !end.peer->closed))
        continue;
      worked = true;
      if (end.closed) {
        std::exchange(end.sink, nullptr)->on_drained();
      } else if (end.arrived.empty()) {
        end.sink->on_failed({Errc::kDisconnected, "the peer closed the connection"});
      } else {
        const StoredFrame frame = std::move(end.arrived.front());
        end.arrived.pop_front();
        end.sink->on_frame(frame.head, frame.payload);
      }
    }
    return worked;
  }

  void submit() override {}
  bool arm() override { return false; }
  [[nodiscard]] int fd() const override { return never_readable_.fd(); }

 private:
  struct NullListener final : fabric::ProviderListener {
    [[nodiscard]] fabric::ProviderAddress address() const override { return {.path = "memory"}; }
  };

  struct Caller final : fabric::Incoming {
    explicit Caller(LinkEnd& far) : end(far) {}
    LinkEnd& end;
  };

  class TamperingLink final : public fabric::Link {
   public:
    TamperingLink(TamperingWorker& worker, LinkEnd& end) : worker_(worker), end_(end) {}
    [[nodiscard]] fabric::LinkLimits limits() const override { return {}; }
    [[nodiscard]] std::string peer_name() const override { return "a peer"; }
    void close() override { end_.closed = true; }

    fabric::Posted send(fabric::WorkId /*id*/, const fabric::Frame& frame) override {
      StoredFrame stored{{frame.head.begin(), frame.head.end()}};
      stored.head.insert(stored.head.end(), frame.body.begin(), frame.body.end());
      for (const fabric::Slice& slice : frame.payload) {
        stored.payload.insert(stored.payload.end(), slice.data, slice.data + slice.size_bytes);
      }
      worker_.carry(end_, std::move(stored));
      return fabric::Posted::kDone;
    }

   private:
    TamperingWorker& worker_;
    LinkEnd& end_;
  };

  void carry(LinkEnd& from, StoredFrame frame) {
    from.sent.push_back(frame);
    while (input_.byte() >= 224) {
      // One frame of any end, or all that it sent from there on.
      const std::vector<StoredFrame>& old = input_.among(ends_).sent;
      if (old.empty()) continue;
      const auto first = old.begin() + input_.below(old.size());
      const auto last = input_.flip() ? first + 1 : old.end();
      std::deque<StoredFrame>& to = (input_.flip() ? from : *from.peer).arrived;
      if (from.sent.size() < kMaxFrames) to.insert(to.end(), first, last);
    }
    if (input_.rarely()) return;
    frame.head = input_.usually(std::move(frame.head));
    frame.payload = input_.usually(std::move(frame.payload));
    from.peer->arrived.push_back(std::move(frame));
  }

  Input& input_;
  const os::EventFd never_readable_ = must(os::EventFd::create());
  fabric::OnIncoming on_incoming_;
  std::deque<LinkEnd> ends_;
};

class TamperingDomain final : public fabric::ProviderDomain {
 public:
  explicit TamperingDomain(Input& input) : input_(input) {}

  Result<std::unique_ptr<fabric::ProviderWorker>> create_worker() override {
    return std::unique_ptr<fabric::ProviderWorker>(new TamperingWorker(input_));
  }
  Result<std::unique_ptr<fabric::Registration>> register_memory(
      std::span<std::byte> /*memory*/, const fabric::RegionOptions& /*options*/) override {
    return std::make_unique<fabric::Registration>();
  }

 private:
  Input& input_;
};

}  // namespace

fabric::Domain open_tampering_domain(Input& input) {
  return fabric::make_domain("rdma", std::make_unique<TamperingDomain>(input), checked_log);
}

}  // namespace farblock::fuzz
