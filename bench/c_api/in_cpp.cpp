// The loads in C++. in_c.c has the same steps.
#include <farblock/disk.h>
#include <farblock/fabric.h>

#include "load.h"

namespace {

using namespace farblock;
using namespace farblock::fabric;

void must(Errc code) {
  if (code != Errc::kOk) load_fails(describe(code).data());
}

template <typename T>
T must(Result<T> result) {
  if (!result) load_fails(result.error().message.c_str());
  return std::move(*result);
}

struct Client final : Handler {
  void on_completion(Endpoint& /*from*/, const Completion& completion) override {
    must(completion.status);
    ++events;
  }
  void on_message(Endpoint& /*from*/, Message& message) override {
    events += message.payload_bytes() != 0 ? 1 : 0;
  }

  Errc post(const load& load, std::size_t index) const {
    const Slice slice = local.slice(index * load.size_bytes, load.size_bytes);
    if (load.kind == FABRIC_WRITE) return endpoint->write(slice, remote, index * 64, {index});
    if (load.kind == FABRIC_MESSAGE) return endpoint->send_active({}, slice, {index});
    return endpoint->fetch_add(remote, 0, 1, {index});
  }

  Errc post_batch(const load& load) {
    for (std::size_t i = 0; i < LOAD_RANGES; ++i) {
      ranges[i] = {local.slice(i * load.size_bytes, load.size_bytes), &remote, scattered_offset(i)};
    }
    return endpoint->read_batch(ranges);
  }

  Endpoint* endpoint = nullptr;
  Region local;
  RemoteRegion remote;
  std::uint64_t events = 0;
  std::array<BatchRange, LOAD_RANGES> ranges;
};

}  // namespace

void disk_in_cpp(load* load) {
  Disk disk = must(Disk::open(load->address));
  const std::uint64_t disk_bytes = disk.info().size_bytes;
  const Buffer buffer = must(disk.allocate(LOAD_DEPTH * load->size_bytes));
  Queue queue = must(disk.open_queue(LOAD_DEPTH));
  std::uint64_t state = 1;
  std::array<IoCompletion, LOAD_DEPTH> done{};
  std::size_t count = LOAD_DEPTH;
  for (std::size_t i = 0; i < count; ++i) done[i].tag = i;
  while (load_goes_on(load)) {
    for (std::size_t i = 0; i < count; ++i) {
      must(done[i].status);
      const Segment page = buffer.segment(done[i].tag * load->size_bytes, load->size_bytes);
      must(queue.read(random_page_offset(&state, disk_bytes), page, done[i].tag));
    }
    count = queue.wait(done, std::chrono::nanoseconds::max());
    load->operations += count;
  }
}

void fabric_in_cpp(load* load) {
  const Domain domain = must(Domain::open(load->address));
  const Region served = must(domain.allocate(LOAD_REMOTE_BYTES, Access::kReadWrite));
  Client client;
  client.local = must(domain.allocate(LOAD_REMOTE_BYTES));
  client.remote = served.remote();
  const auto worker = must(Worker::create(domain));
  const auto accept = [&](Request request) { must(request.accept(client)); };
  const Listener listener = must(worker->listen(load->address, {.on_request = accept}));
  client.endpoint = must(worker->connect(listener.address(), client));

  const std::uint64_t events_each = load->kind == FABRIC_MESSAGE ? 2 : 1;
  while (load_goes_on(load)) {
    if (load->kind == FABRIC_BATCH) {
      must(client.post_batch(*load));
      ++load->operations;
    } else {
      for (std::size_t i = 0; i < LOAD_DEPTH; ++i) must(client.post(*load, i));
      load->operations += LOAD_DEPTH;
    }
    while (client.events < load->operations * events_each) worker->poll();
  }
}
