// The block protocol: two hostile initiators against a whole target, threads and all, over `shm`.
#include <deque>
#include <map>

#include "fuzz/checked_volume.h"
#include "fuzz/host.h"
#include "os/random.h"
#include "protocol/native/extents.h"
#include "protocol/native/io.h"
#include "protocol/native/listing.h"
#include "target/target.h"

namespace farblock::fuzz {
namespace {

using protocol::Step;

constexpr std::array kVolumeNames = {"ram", "file", "direct", "shared", "read-only"};

std::unique_ptr<target::Target> start_target() {
  const std::array<volume::Info, kVolumeNames.size()> kinds = {
      {{.is_ram = true},
       {},
       {.block_size_bytes = 4096, .io_outlives_process = true},
       {.shared = true},
       {.read_only = true, .is_ram = true}}};
  target::Settings settings;
  settings.listen = {fmt::format("shm:@farblock-fuzz-{:x}", os::random_id())};
  for (std::size_t i = 0; i < kinds.size(); ++i) {
    settings.volumes.push_back({kVolumeNames[i], std::make_shared<CheckedVolume>(kinds[i])});
  }
  settings.log = checked_log;
  return must(target::Target::start(settings));
}

// A control connection or a queue.
class Line final : public fabric::Handler {
 public:
  void open(fabric::Worker& worker, const std::string& address, Bytes hello) {
    close();
    endpoint_ = must(worker.connect(address, *this, {.endpoint = {.private_data = hello}}));
    await([this] { return endpoint_->connected(); });
  }

  void close() {
    if (endpoint_ != nullptr) endpoint_->abort();
    await([] { return false; });
  }

  void send(Bytes header, Buffer payload) {
    if (endpoint_ == nullptr) return;
    const Buffer& kept = payloads_.emplace_back(std::move(payload));
    const Bytes fitting = header.first(std::min(header.size(), fabric::kMaxHeaderBytes));
    if (endpoint_->send_active(fitting, fabric::Slice(kept.data(), kept.size())) != Errc::kOk) {
      close();
    }
  }

  /// Or until the connection has ended. The target must not keep it waiting.
  void await(const std::function<bool()>& done) {
    const TimePoint deadline = os::now() + std::chrono::minutes(5);
    while (endpoint_ != nullptr && !done()) {
      endpoint_->worker().wait(std::chrono::seconds(1));
      require(os::now() < deadline, "the target answers or hangs up");
    }
  }

  std::function<void(fabric::Message&)> on_answer;

 private:
  void on_message(fabric::Endpoint& /*endpoint*/, fabric::Message& message) override {
    on_answer(message);
  }
  void on_closed(fabric::Endpoint& /*endpoint*/) override { endpoint_ = nullptr; }

  fabric::Endpoint* endpoint_ = nullptr;
  std::deque<Buffer> payloads_;
};

class Initiator {
 public:
  /// `claimed`: whether any initiator has asked to write yet.
  Initiator(Input& input, Host& host, std::string address, bool& claimed)
      : input_(input), host_(host), address_(std::move(address)), claimed_(claimed) {
    control_.on_answer = [this](fabric::Message& message) { on_reply(message); };
    queue_.on_answer = [this](fabric::Message& message) { on_response(message); };
  }

  ~Initiator() {
    queue_.close();
    control_.close();
  }

  void step() {
    switch (std::exchange(started_, true) ? input_.below(16) : 0) {
      case 0:
        greet(control_, protocol::Role::kControl);
        ask(Step::kQuery);
        ask(Step::kAttach);
        [[fallthrough]];
      case 1: return open_queue();
      case 2: return ask(static_cast<Step>(input_.below(9)));
      case 3:
        if (input_.flip()) return name_region(input_.usually(input_.below(4)));
        if (input_.flip()) return control_.close();
        ask(Step::kDrain);
        return ask(Step::kDetach);
      case 4:
        if (input_.rarely()) host_.shrink_file(input_.below(Host::kLargeBytes / 2));
        if (input_.rarely()) host_.renew(input_.flip() ? Host::kHeap : Host::kFile);
        [[fallthrough]];
      case 5:
        if (input_.flip()) ask(Step::kExtents);
        [[fallthrough]];
      case 6: return await_responses();
      default: return request();
    }
  }

  void await_responses() {
    queue_.await([this] { return unanswered_.empty(); });
  }

 private:
  void greet(Line& line, protocol::Role role) {
    const protocol::Hello hello{.role = static_cast<std::uint16_t>(role),
                                .session = attached_.session,
                                .depth = input_.usually(16)};
    line.open(*host_.worker, address_, input_.usually(joined(hello)));
  }

  void ask(Step step) {
    protocol::Control control{.step = step, .sequence = ++sequence_};
    control.text = input_.among(kVolumeNames);
    if (step == Step::kAttach) {
      const auto flags = input_.one_of<std::uint32_t>({1, 0, 3, 4, 5, 7, 8, 12});
      const std::uint64_t generation = input_.flip() ? attached_.generation.get() : 0;
      control.set_body(protocol::Attach{input_.below(2), input_.usually(generation), flags, 0});
    } else if (step == Step::kResize) {
      control.set_body(protocol::Resize{input_.usually(CheckedVolume::kBytes + 4096)});
    } else if (step == Step::kExtents) {
      control.set_body(protocol::ExtentsRequest{input_.usually(std::uint64_t{4096}),
                                                input_.usually(CheckedVolume::kBytes - 4096),
                                                input_.usually(2U)});
    }
    if (input_.rarely()) control.text = text_of(input_.bytes(input_.below(300)));
    control.body = input_.usually(control.body);
    const Buffer header = input_.usually(joined(control.head()));
    const auto sent = protocol::Control::parse(header, control.payload());
    awaited_ = sent ? sent->sequence : 0;
    control_.send(header, control.payload());
    if (const auto attach = sent && sent->step == Step::kAttach ? sent->body_as<protocol::Attach>()
                                                                : std::nullopt) {
      const bool writes = (attach->flags & protocol::Attach::kWrite) != 0;
      asked_to_write_ |= writes;
      // It may have to wait for an earlier claim to lapse.
      if (writes && std::exchange(claimed_, true)) {
        const TimePoint end = os::now() + std::chrono::milliseconds(2);
        while (awaited_ && os::now() < end) host_.worker->wait(end - os::now());
        return;
      }
    }
    control_.await([this] { return !awaited_; });
  }

  void on_reply(fabric::Message& message) {
    const auto reply = must(protocol::Control::parse(message.header(), message.payload()));
    if (reply.sequence == awaited_) awaited_.reset();
    if (reply.status != Errc::kOk) return require_clean(reply.text);
    if (reply.step == Step::kDetach) reach("detached");
    if (reply.step == Step::kList) {
      must(protocol::Listing::parse(reply, ""));
      protocol::Control damaged = reply;
      input_.damage(damaged.body);
      static_cast<void>(protocol::Listing::parse(damaged, ""));
    }
    if (reply.step == Step::kExtents) parse_damaged_extents(reply);
    if (reply.step != Step::kAttach) return;
    attached_ = reply.body_as<protocol::Attached>().value();
    reach("attached");
  }

  void parse_damaged_extents(protocol::Control reply) {
    reach("mapped");
    reply.append_to_body(protocol::DataExtent{});
    input_.damage(reply.body);
    const protocol::ExtentsRequest asked{4096, CheckedVolume::kBytes, 2};
    const auto map = protocol::parse_extents(reply, asked, 512);
    if (!map) return;
    std::uint64_t position = asked.offset_bytes;
    require(map->end_bytes > position && map->end_bytes - position <= asked.length_bytes,
            "a map describes a start of its range");
    for (const auto& [offset, length] : map->data) {
      require(offset >= position && within(offset, length, map->end_bytes), "extents are in order");
      position = offset + length + 1;
    }
  }

  void open_queue() {
    greet(queue_, protocol::Role::kQueue);
    unanswered_.clear();
    for (std::uint32_t index = 0; index < host_.regions.size(); ++index) name_region(index);
  }

  void name_region(std::uint32_t index) {
    const protocol::RegionBinding name{
        .index = index,
        .descriptor = host_.regions[index % host_.regions.size()].remote().serialize()};
    send_request(input_.usually(joined(name)), {});
  }

  void request() {
    const auto kind = static_cast<block::Op>(input_.one_of({0, 1, 0, 1, 2, 3, 4}));
    const std::uint64_t length_bytes = input_.one_of({4096, 512, 0, 16384});
    const std::uint16_t count = block::moves_data(kind) ? input_.one_of({1, 2, 16, 256}) : 0;
    const std::uint64_t offset_bytes = input_.flip() ? CheckedVolume::kBytes - length_bytes : 0;
    Buffer header = joined(protocol::Request{kind, static_cast<std::uint8_t>(input_.below(4)),
                                             count, ++sequence_, input_.usually(offset_bytes),
                                             input_.usually(length_bytes)});
    Buffer payload;
    Buffer& list = count <= protocol::kHeaderSegments ? header : payload;
    const std::uint32_t region = input_.usually(input_.below(kind == block::Op::kRead ? 2 : 4));
    const std::uint64_t start_bytes =
        input_.usually(input_.flip() ? Host::kLargeBytes - length_bytes : 0);
    for (std::uint64_t i = 0; i < count; ++i) {
      const std::uint32_t piece_bytes = length_bytes / count;
      const Buffer segment =
          joined(protocol::Segment{region, piece_bytes, start_bytes + i * piece_bytes});
      list.insert(list.end(), segment.begin(), segment.end());
    }
    if (payload.empty() && input_.below(4) == 1) {
      payload.resize(input_.usually(length_bytes) % Host::kLargeBytes);
    }
    header = input_.usually(header);
    send_request(header, input_.usually(payload));
  }

  void send_request(Bytes header, Buffer payload) {
    queue_.send(header, std::move(payload));
    const auto request = take<protocol::Request>(header);
    if (request && request->opcode != protocol::kRegionOpcode)
      unanswered_.emplace(request->id, request->opcode);
  }

  void on_response(fabric::Message& message) {
    Bytes header = message.header();
    const protocol::Response response = take<protocol::Response>(header).value();
    const bool ambiguous = unanswered_.count(response.id) > 1 || confused_;
    const auto entry = unanswered_.find(response.id);
    require(entry != unanswered_.end(), "a request is answered only once");
    const block::Op kind = unanswered_.extract(entry).mapped();
    confused_ = ambiguous;
    if (response.status != 0) return reach("failed");
    if (kind == block::Op::kRead) reach("read");
    if (kind == block::Op::kWrite) reach("written");
    require(ambiguous || asked_to_write_ || !block::changes_volume(kind), "a reader cannot write");
  }

  Input& input_;
  Host& host_;
  const std::string address_;
  bool& claimed_;
  Line control_;
  Line queue_;
  protocol::Attached attached_{};
  std::optional<std::uint32_t> awaited_;
  std::multimap<std::uint32_t, block::Op> unanswered_;
  std::uint32_t sequence_ = 0;
  bool started_ = false;
  bool asked_to_write_ = false;
  bool confused_ = false;  // Two requests have had one id, so that responses could be either's.
};

}  // namespace

void fuzz_block(Input& input) {
  Host& host = Host::of("shm", 0);
  const auto target = start_target();
  {
    bool claimed = false;
    const std::string& address = target->addresses().front();
    std::array<Initiator, 2> initiators{
        {{input, host, address, claimed}, {input, host, address, claimed}}};
    while (!input.empty()) initiators[input.below(4) / 3].step();
    for (Initiator& initiator : initiators) initiator.await_responses();
  }
  must(target->stop(std::chrono::minutes(5)));
  host.tidy();
}

}  // namespace farblock::fuzz
