// The part of SessionTable whose requests wait for a pool's storage.
#include "export/on_demand/on_demand.h"
#include "export/session_table.h"
#include "os/error.h"

namespace farblock::exports {
namespace {

// A client waits 5 s for a step by default, and should get the cause before it gives up.
constexpr Duration kQueryWaitsFor = std::chrono::seconds(4);

}  // namespace

struct SessionTable::Demand : StorageWait {
  enum class Stage : std::uint8_t { kNew, kLookingUp, kOpening };

  Stage stage = Stage::kNew;
  TimePoint deadline;
};

SessionTable::Demand& SessionTable::demand_of(Client& client, TimePoint deadline) {
  if (!client.demand) {
    client.demand = std::make_shared<Demand>();
    client.demand->wake = [this, id = client.id] { wake(id); };
    client.demand->deadline = deadline;
  }
  return *client.demand;
}

SessionTable::Outcome SessionTable::wait_for_storage(Client& client) {
  client.attach_by.reset();
  due_.add(client.id, client.demand->deadline);
  return std::nullopt;
}

SessionTable::Outcome SessionTable::step(Client& client, const LookUpRequest& request,
                                         TimePoint now) {
  if (!volumes_.on_demand().has_source()) return ControlReply();
  Demand& demand = demand_of(client, now + request.timeout);
  if (std::exchange(demand.stage, Demand::Stage::kLookingUp) == Demand::Stage::kNew) {
    volumes_.on_demand().look_up("", client.demand);
  }
  if (demand.pending && now < demand.deadline) return wait_for_storage(client);
  if (demand.pending) return fail(Errc::kRefused, "the pool's storage has not answered yet");
  if (!demand.error) return ControlReply();
  return fail(Errc::kRefused, "the pool cannot be read: {}", demand.error->message);
}

SessionTable::Outcome SessionTable::step(Client& client, const QueryRequest& request,
                                         TimePoint now) {
  const auto select_open = [&](const std::string& name) -> Outcome {
    const auto view = query(client.id, name);
    FARBLOCK_TRY(view);
    return ControlReply(*view);
  };
  OnDemand& pool = volumes_.on_demand();
  if (!pool.has_source()) return select_open(request.name);

  Demand& demand = demand_of(client, now + kQueryWaitsFor);
  if (demand.pending && now < demand.deadline) return wait_for_storage(client);
  if (demand.pending) {
    return fail(Errc::kRefused, "volume {} is not open yet: the pool's storage has not answered",
                printable(request.name));
  }
  const Result<std::string> name = volumes_.resolve(client.peer, request.name);
  const bool is_configured = name && !pool.offers().find(*name);
  // Another program may have added, replaced or removed any volume that is not in use.
  const bool is_known = name && !request.name.empty() && (is_configured || pool.is_in_use(*name));
  if (demand.stage == Demand::Stage::kNew && !is_known) {
    demand.stage = Demand::Stage::kLookingUp;
    pool.look_up(request.name, client.demand);
    return wait_for_storage(client);
  }
  if (is_configured) return select_open(*name);
  if (demand.stage == Demand::Stage::kOpening && demand.error && name) return fail(*demand.error);
  if (demand.stage == Demand::Stage::kLookingUp && demand.error &&
      (!name || pool.state_of(*name) == nullptr)) {
    return fail(Errc::kRefused, "the pool cannot be read: {}", demand.error->message);
  }
  FARBLOCK_TRY(name);
  demand.stage = Demand::Stage::kOpening;
  const auto state = pool.open(*name, client.demand);
  FARBLOCK_TRY(state);
  return *state == nullptr ? wait_for_storage(client) : select_open(*name);
}

}  // namespace farblock::exports
