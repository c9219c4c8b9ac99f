#include "pool.h"

#include <algorithm>

#include "directory.h"
#include "draft.h"
#include "extents.h"
#include "header.h"
#include "removal.h"
#include "space.h"
#include "volume/rbd/own_names.h"

namespace farblock::volume::rbd {
namespace {

class PoolClient final : public RbdPoolClient {
 public:
  PoolClient(Client client, std::string location)
      : client_(std::make_shared<const Client>(std::move(client))),
        location_(std::move(location)) {}

  [[nodiscard]] const std::string& location() const override { return location_; }

  Result<std::vector<Name>> list() override {
    constexpr std::size_t kRoomForNewImages = 256;
    std::vector<rbd_image_spec_t> images;
    std::size_t count = last_count_;
    int returned = -ERANGE;
    while (returned == -ERANGE) {
      count += kRoomForNewImages;
      images.resize(count);
      returned = rbd_list2(client_->pool.get(), images.data(), &count);
    }
    if (returned == -EPERM || returned == -EACCES) return may_not_read();
    FARBLOCK_TRY(check(returned, "list its images"));
    last_count_ = count;
    std::vector<Name> names;
    for (const rbd_image_spec_t& image : std::span(images).first(count)) {
      names.push_back({image.name, image.id});
    }
    rbd_image_spec_list_cleanup(images.data(), count);
    return names;
  }

  Result<std::string> id_of(const std::string& name) override { return rbd::id_of(*client_, name); }

  Result<std::vector<Facts>> describe(std::span<const std::string> ids, RbdCall& call) override {
    std::vector<std::string> objects(ids.size());
    std::ranges::transform(ids, objects.begin(), header_object);
    std::vector<Facts> all(ids.size());
    const auto note = [&](std::size_t index, const Entries& entries) {
      const Header header = parse_header(entries);
      Facts& facts = all[index];
      facts.exists = true;
      facts.size_bytes = header.size_bytes;
      facts.can_fence = (header.features & (RBD_FEATURE_EXCLUSIVE_LOCK | RBD_FEATURE_JOURNALING)) ==
                        RBD_FEATURE_EXCLUSIVE_LOCK;
      facts.has_clones = header.has_clones();
      facts.has_unused_snapshot = !header.unused_snapshots().empty();
      const auto settings = header.metadata.find(rbd_settings_key(ids[index]));
      if (settings != header.metadata.end()) facts.settings = settings->second;
      ++call.steps;
    };
    FARBLOCK_TRY(read_entries(client_->pool.get(), objects, note));
    return all;
  }

  Result<std::uint64_t> used_bytes(const std::string& id) override {
    return used_bytes_of(*client_, id, LIBRADOS_SNAP_HEAD);
  }

  Result<PoolSpace> space() override {
    return space_of(*client_, rados_ioctx_get_id(client_->pool.get()));
  }

  Result<bool> can_be_cloned(const std::string& id) override {
    const auto layer = read_layer(*client_, layer_id(*client_, id));
    FARBLOCK_TRY(layer);
    return (layer->features & (RBD_FEATURE_LAYERING | RBD_FEATURE_MIGRATING)) ==
           RBD_FEATURE_LAYERING;
  }

  Result<std::optional<Origin>> origin_if_unchanged(const std::string& id) override {
    const std::optional<Origin> none;
    const auto layer = read_layer(*client_, layer_id(*client_, id));
    FARBLOCK_TRY(layer);
    const std::optional<LayerId>& parent = layer->parent;
    if (!parent || !is_in_own_pool(*client_, *parent)) return none;
    const auto written = may_have_objects(*client_, *layer);
    FARBLOCK_TRY(written);
    if (*written) return none;
    const auto header = read_header(*client_, parent->image);
    FARBLOCK_TRY(header);
    const auto snapshot =
        std::ranges::find(header->snapshots, parent->snapshot, &Header::Snapshot::id);
    if (snapshot == header->snapshots.end() || !creator_of_snapshot(snapshot->name)) return none;
    return std::optional(Origin{parent->image, snapshot->name, layer->overlap_bytes});
  }

  Result<std::unique_ptr<RbdDraft>> begin(const NewImage& image,
                                          const std::optional<Origin>& origin,
                                          RbdCall& call) override {
    return begin_draft(client_, image, origin, call);
  }

  Result<std::string> unlink(const std::string& name, RbdCall& call) override {
    return unlink_image(*client_, name, call);
  }

  Result<std::string> tidy(const std::string& id, RbdCall& call) override {
    return tidy_image(*client_, id, call);
  }

  static Failure may_not_read() {
    return fail(Errc::kAccessDenied, "Ceph's user may not use it; it needs `profile rbd` there");
  }

 private:
  const std::shared_ptr<const Client> client_;
  const std::string location_;
  std::atomic<std::size_t> last_count_{0};
};

}  // namespace

Result<std::shared_ptr<RbdPoolClient>> open_pool_client(const RbdSpec& spec,
                                                        std::atomic<bool>& connected) {
  auto client = connect_to_pool(spec, connected);
  FARBLOCK_TRY(client);
  // In a full pool a request then fails rather than waits, and a removal works.
  rados_set_pool_full_try(client->pool.get());
  const int found = rados_stat(client->pool.get(), kDirectory, nullptr, nullptr);
  if (found == -EPERM || found == -EACCES) return PoolClient::may_not_read();
  if (found == -ENOENT && !spec.name_space.empty()) {
    return fail(Errc::kNotFound, "there is no namespace {0}; run `rbd namespace create {1}/{0}`",
                spec.name_space, spec.pool);
  }
  auto location = location_of(*client);
  FARBLOCK_TRY(location);
  return std::make_shared<PoolClient>(std::move(*client), std::move(*location));
}

}  // namespace farblock::volume::rbd
