// A worker's loop, and the comings and goings of its connections.
#include "target/worker.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <thread>

#include "fabric/core/worker_report.h"
#include "os/error.h"
#include "os/memory/placement.h"
#include "target/local_users.h"
#include "target/native/control_connection.h"
#include "target/native/io_queue.h"
#include "target/registry.h"

namespace farblock::target {

bool Port::poll() {
  const bool worked = fabric->poll();
  return owner->advance() || worked;
}

Worker::Worker(Setup& setup, std::unique_ptr<Pool> pool, std::unique_ptr<volume::IoChannel> volumes)
    : index_(setup.index),
      settings_(setup.settings),
      tell_(std::move(setup.tell)),
      gate_(setup.gate),
      pool_(std::move(pool)),
      lender_(*pool_, active_, setup.domains, settings_.log),
      ports_(setup.domains.size()),
      volumes_(std::move(volumes)) {}

Result<std::unique_ptr<Worker>> Worker::assemble(Setup& setup) {
  const os::NumaScope placement(setup.thread.cpu);
  auto pool = Pool::create(Staging::create(setup.staging_bytes), setup.domains);
  FARBLOCK_TRY(pool);
  auto volumes = volume::IoChannel::create();
  FARBLOCK_TRY(volumes);
  std::unique_ptr<Worker> worker(new Worker(setup, std::move(*pool), std::move(*volumes)));
  for (std::size_t i = 0; i < setup.domains.size(); ++i) {
    FARBLOCK_TRY(worker->open_port(setup.domains[i], worker->ports_[i]));
  }
  return worker;
}

Result<std::unique_ptr<Worker>> Worker::create(Setup setup, os::Loop& loop) {
  auto worker = assemble(setup);
  if (worker) (*worker)->loop_ = &loop;
  return worker;
}

bool Worker::turn() {
  bool worked = loop_->mailbox()->run();
  for (Port& port : ports_) worked |= port.poll();
  return poll() || worked;
}

Result<std::unique_ptr<Worker>> Worker::start(Setup setup) {
  auto assembled = assemble(setup);
  FARBLOCK_TRY(assembled);
  std::unique_ptr<Worker> worker = std::move(*assembled);
  auto thread = os::LoopThread::start(fmt::format("fb-worker-{}", setup.index), setup.thread);
  FARBLOCK_TRY(thread);
  worker->thread_ = std::move(*thread);
  worker->loop_ = &worker->thread_->loop();
  Result<> watched;
  worker->thread_->call([&] { watched = worker->watch_sources(); });
  FARBLOCK_TRY(watched);
  return worker;
}

Result<> Worker::open_port(const fabric::Domain& domain, Port& port) {
  auto fabric = fabric::Worker::create(domain);
  FARBLOCK_TRY(fabric);
  port.owner = this;
  port.domain_index = &port - ports_.data();
  port.fabric = std::move(*fabric);
  return {};
}

Result<> Worker::watch_sources() {
  for (Port& port : ports_) FARBLOCK_TRY(loop_->watch(port, port.fabric->fd()));
  FARBLOCK_TRY(lender_.start(*loop_));
  return loop_->watch(*this, volumes_->fd());
}

Worker::~Worker() { stop(); }

void Worker::stop() {
  if (!thread_) return;
  // Only the loop gives back what the volumes' requests have borrowed.
  for (bool busy = true; busy;) {
    thread_->call([&] {
      close_queues(std::nullopt);
      busy = volumes_->in_flight() != 0;
    });
    if (busy) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  thread_.reset();
}

bool Worker::poll() {
  const bool completed = volumes_->poll();
  return advance() || completed;
}

bool Worker::advance() {
  bool worked = false;
  std::size_t kept = 0;
  for (std::size_t i = 0; i < active_.size(); ++i) {
    QueueLink* link = active_[i];
    worked |= link->advance();
    if (link->stays_active()) active_[kept++] = link;
  }
  active_.resize(kept);
  submit_to_volumes();
  return worked;
}

void Worker::submit_to_volumes() {
  if (!std::exchange(unsubmitted_, false)) return;
  volumes_->submit();
  loop_->wake(*this);
}

void Worker::start_on_volume(volume::Volume& volume, volume::Request& request) {
  volumes_->start(volume, request);
  unsubmitted_ = true;
}

void Worker::wake_ports() {
  for (Port& port : ports_) wake(port);
}

Port& Worker::port_of(const fabric::Request& request) {
  return *std::find_if(ports_.begin(), ports_.end(),
                       [&](const Port& port) { return port.fabric.get() == &request.worker(); });
}

void Worker::admit_other_users(bool admitted) {
  admits_other_users_ = admitted;
  if (admitted) return;
  for (const ConnectionId link : std::exchange(other_users_, {})) hang_up(link);
}

void Worker::on_request(fabric::Request request,
                        const std::optional<os::IpAddress>& loopback_port) {
  Result<> own_user;
  if (loopback_port && !request.key()) {
    own_user = check_local_user(*loopback_port, request.peer_address());
  }
  const Result<> taken = own_user || admits_other_users_ ? take_in(request, !own_user) : own_user;
  if (taken) return;
  log(settings_.log, LogLevel::kWarning, "refused {}: {}", request.peer_address(),
      taken.error().message);
  refuse(request, taken.error());
}

void Worker::refuse(fabric::Request& request, const Error& cause) {
  gate_.count_refusal(cause.code);
  request.reject(cause.message, cause.code);
}

Result<> Worker::take_in(fabric::Request& request, bool of_other_user) {
  const auto hello = protocol::parse_hello(request.private_data());
  FARBLOCK_TRY(hello);
  auto pass = gate_.enter(request.key_name());
  FARBLOCK_TRY(pass);
  const ConnectionId link{index_, ++last_link_};
  const auto role = static_cast<protocol::Role>(hello->role.get());
  if (role == protocol::Role::kControl) {
    auto control = std::make_unique<ControlLink>(*this, port_of(request), link, std::move(*pass));
    FARBLOCK_TRY(control->accept(request));
    controls_.emplace(link, std::move(control));
    if (of_other_user) other_users_.insert(link);
    return {};
  }
  if (role != protocol::Role::kQueue) {
    return fail(Errc::kUnsupported, "its greeting has the unknown role {}", hello->role.get());
  }
  if (hello->depth == 0 || hello->depth > protocol::kMaxDepth) {
    return fail(Errc::kInvalidArgument, "a queue's depth is 1 to {}, not {}", protocol::kMaxDepth,
                hello->depth.get());
  }
  tell([link, session = hello->session, key = request.key()](Registry& registry) {
    registry.on_queue_request(link, session, key);
  });
  applicants_.emplace(link, Applicant{std::move(request), hello->depth, std::move(*pass)});
  ++queue_count_;
  return {};
}

std::shared_ptr<Share> Worker::share_of(std::uint64_t session) const {
  for (const auto& [link, queue] : queues_) {
    if (queue->session() == session) return queue->share();
  }
  return std::make_shared<Share>(*pool_);
}

void Worker::admit(ConnectionId link, Result<exports::QueueGrant> admission) {
  Applicant applicant = std::move(applicants_.extract(link).mapped());
  Port& port = port_of(applicant.request);
  wake(port);
  if (!admission) {
    log(settings_.log, LogLevel::kInfo, "refused a queue of {}: {}",
        applicant.request.peer_address(), admission.error().message);
    refuse(applicant.request, admission.error());
    --queue_count_;
    return;
  }
  auto share = share_of(admission->session);
  auto queue =
      std::make_unique<QueueLink>(*this, port, link, std::move(*admission), applicant.depth,
                                  std::move(share), std::move(applicant.pass));
  QueueLink& admitted = *(queues_[link] = std::move(queue));
  admitted.accept(applicant.request);
  if (draining_) admitted.drain();
}

void Worker::retire(ConnectionId link) {
  loop_->post([this, link] {
    controls_.erase(link);
    other_users_.erase(link);
    const auto queue = queues_.find(link);
    if (queue == queues_.end()) return;
    const std::uint64_t session = queue->second->session();
    std::erase(active_, queue->second.get());
    queues_.erase(queue);
    --queue_count_;
    tell([session](Registry& registry) { registry.on_queue_closed(session); });
  });
}

void Worker::reply(ConnectionId link, const protocol::Control& reply) {
  if (const auto found = controls_.find(link); found != controls_.end()) found->second->send(reply);
}

void Worker::hang_up(ConnectionId link) {
  if (const auto found = controls_.find(link); found != controls_.end()) found->second->hang_up();
}

void Worker::close_queues(std::optional<std::uint64_t> session) {
  for (const auto& [link, queue] : queues_) {
    if (!session || queue->session() == *session) queue->close();
  }
}

void Worker::drain() {
  draining_ = true;
  for (const auto& [link, queue] : queues_) queue->drain();
}

std::future<void> Worker::refresh_status() {
  std::promise<void> refreshed;
  std::future<void> future = refreshed.get_future();
  loop_->post([this, done = std::move(refreshed)]() mutable {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    const std::lock_guard lock(status_mutex_);
    status_ = {queue_count(), loop_->counts(), static_cast<std::uint64_t>(usage.ru_nvcsw)};
    done.set_value();
  });
  return future;
}

WorkerStatus Worker::status() const {
  const std::lock_guard lock(status_mutex_);
  return status_;
}

void Worker::log_totals(LogLevel level) const {
  fabric::Counters sum;
  for (const Port& port : ports_) sum += port.fabric->counters();
  fabric::log_report(settings_.log, {index_, sched_getcpu(), operations_, loop_->counts(), sum},
                     level);
}

}  // namespace farblock::target
