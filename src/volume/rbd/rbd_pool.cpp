#include "volume/rbd/rbd_pool.h"

#include "volume/pool/pool_spec.h"
#include "volume/pool/settings_text.h"
#include "volume/rbd/background.h"
#include "volume/rbd/connection.h"
#include "volume/rbd/pool_catalogue.h"
#include "volume/rbd/pool_link.h"

namespace farblock::volume {
namespace {

using CallKind = RbdPoolLink::Kind;

RbdPoolClient::NewImage new_image_for(const PoolEntry& entry) {
  return {entry.name, entry.size_bytes, to_text(entry.settings), entry.settings.shared,
          entry.settings.is_snapshot};
}

class DraftInCeph final : public Draft {
 public:
  DraftInCeph(std::shared_ptr<RbdPoolLink> link, std::shared_ptr<RbdDraft> image)
      : link_(std::move(link)), image_(std::move(image)) {}

  ~DraftInCeph() override {
    run_for_at_most(link_->spec().open_timeout,
                    [image = std::move(image_)]() mutable { image.reset(); });
  }

  // The call may outlast `data`.
  Result<> write(std::uint64_t offset_bytes, Bytes data) override {
    return link_->call<void>(
        CallKind::kChange,
        [image = image_, offset_bytes, copy = std::string(text_of(data))](
            RbdPoolClient&, RbdCall&) { return image->write(offset_bytes, bytes_of_text(copy)); });
  }

  Result<> commit() override {
    return link_->call<void>(CallKind::kChange, [image = image_](RbdPoolClient&, RbdCall& call) {
      return image->publish(call);
    });
  }

 private:
  const std::shared_ptr<RbdPoolLink> link_;
  std::shared_ptr<RbdDraft> image_;
};

Result<bool> clone_rbd_image(RbdPoolClient& client, RbdConnection& source,
                             const RbdPoolClient::NewImage& wanted, RbdCall& call) {
  std::shared_ptr<RbdImage> image = source.image();
  if (!image) return fail(Errc::kBusy, "its source's image is being opened anew; try again");
  const RbdImage::Properties properties = std::exchange(image, nullptr)->properties();
  if (properties.location != client.location()) return false;
  auto clonable = client.can_be_cloned(properties.id);
  if (!clonable || !*clonable) return clonable;

  // All clones of a snapshot volume share its parent, so they need no new snapshot and lengthen no
  // chain.
  const auto unchanged = client.origin_if_unchanged(properties.id);
  FARBLOCK_TRY(unchanged);
  RbdPoolClient::Origin origin =
      unchanged->value_or(RbdPoolClient::Origin{properties.id, "", source.size_bytes()});
  origin.size_bytes = std::min(origin.size_bytes, source.size_bytes());
  std::unique_ptr<RbdSnapshot> snapshot;
  if (!*unchanged) {
    FARBLOCK_TRY(
        assign(snapshot, source.snapshots().take(kRbdSilentClientWait, [&] { ++call.steps; })));
    origin.snapshot = snapshot->name();
  }
  const auto draft = client.begin(wanted, origin, call);
  FARBLOCK_TRY(draft);
  FARBLOCK_TRY((*draft)->publish(call));
  return true;
}

class RbdPool final : public Pool {
 public:
  explicit RbdPool(std::shared_ptr<RbdPoolLink> link) : link_(std::move(link)) {}
  ~RbdPool() override { link_->close(); }

  [[nodiscard]] std::string name() const override {
    return name_of(PoolSpec{Kind::kRbd, "", link_->spec()});
  }

  [[nodiscard]] Result<> check_name(const std::string& name) const override {
    return check_rbd_volume_name(name);
  }

  void expire_cache() override { catalogue_->forget(); }

  Result<std::vector<PoolEntry>> scan() override {
    auto found = link_->call<RbdCatalogue::Scan>(
        CallKind::kRead, [catalogue = catalogue_](RbdPoolClient& client, RbdCall& call) {
          return catalogue->scan(client, call);
        });
    FARBLOCK_TRY(found);
    for (const std::string& id : found->untidy) link_->tidy_later(id);
    return std::move(found->entries);
  }

  Result<std::optional<PoolEntry>> find(const std::string& volume) override {
    FARBLOCK_TRY(check_name(volume));
    return link_->call<std::optional<PoolEntry>>(
        CallKind::kRead, [catalogue = catalogue_, volume](RbdPoolClient& client, RbdCall& call) {
          return catalogue->find(client, volume, call);
        });
  }

  Result<PoolSpace> space() override {
    return link_->call<PoolSpace>(CallKind::kRead,
                                  [](RbdPoolClient& client, RbdCall&) { return client.space(); });
  }

  [[nodiscard]] Spec spec_of(const PoolEntry& entry) const override {
    Spec spec;
    spec.kind = Kind::kRbd;
    spec.rbd = link_->spec();
    spec.rbd.image = entry.name;
    spec.id = catalogue_->image_id(entry.name);
    spec.block_size_bytes = entry.settings.block_size_bytes;
    spec.read_only = entry.settings.read_only;
    spec.shared = entry.settings.shared;
    return spec;
  }

  Result<std::unique_ptr<Draft>> begin(const PoolEntry& entry) override {
    FARBLOCK_TRY(check_entry(entry));
    auto image = link_->call<std::unique_ptr<RbdDraft>>(
        CallKind::kChange, [wanted = new_image_for(entry)](RbdPoolClient& client, RbdCall& call) {
          return client.begin(wanted, std::nullopt, call);
        });
    FARBLOCK_TRY(image);
    return std::make_unique<DraftInCeph>(link_, std::move(*image));
  }

  Result<bool> clone(Volume& source, const PoolEntry& entry) override {
    FARBLOCK_TRY(check_entry(entry));
    auto* const connection = dynamic_cast<RbdConnection*>(source.cluster_lock());
    if (connection == nullptr || !connection->spec().rbd.snapshot.empty()) return false;
    return link_->call<bool>(
        CallKind::kChange, [origin = connection->shared_from_this(), wanted = new_image_for(entry)](
                               RbdPoolClient& client, RbdCall& call) {
          return clone_rbd_image(client, *origin, wanted, call);
        });
  }

  Result<> remove(const std::string& volume) override {
    FARBLOCK_TRY(check_name(volume));
    const auto id = link_->call<std::string>(
        CallKind::kChange,
        [volume](RbdPoolClient& client, RbdCall& call) { return client.unlink(volume, call); });
    FARBLOCK_TRY(id);
    // The volume is gone now, whatever becomes of its space.
    const auto again = link_->call<std::string>(
        CallKind::kChange,
        [id = *id](RbdPoolClient& client, RbdCall& call) { return client.tidy(id, call); });
    if (!again || !again->empty()) link_->tidy_later(again.value_or(*id));
    return {};
  }

 private:
  [[nodiscard]] Result<> check_entry(const PoolEntry& entry) const {
    FARBLOCK_TRY(check_name(entry.name));
    return check_storable(entry.settings);
  }

  const std::shared_ptr<RbdPoolLink> link_;
  const std::shared_ptr<RbdCatalogue> catalogue_ = std::make_shared<RbdCatalogue>();
};

}  // namespace

Result<std::unique_ptr<Pool>> open_rbd_pool(const RbdSpec& spec, const LogCallback& log) {
  const auto plugin = load_rbd_plugin();
  FARBLOCK_TRY(plugin);
  return std::make_unique<RbdPool>(std::make_shared<RbdPoolLink>(**plugin, spec, log));
}

}  // namespace farblock::volume
