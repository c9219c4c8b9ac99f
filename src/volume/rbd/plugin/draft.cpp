#include "draft.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "directory.h"
#include "encoding.h"
#include "header.h"
#include "pool.h"
#include "removal.h"
#include "volume/rbd/own_names.h"

namespace farblock::volume::rbd {
namespace {

// Each parent slows down the reads that reach it, and Linux maps no image with more.
constexpr std::size_t kMaxParents = 16;

using Options = std::unique_ptr<void, void (*)(rbd_image_options_t)>;

Options options_for(const RbdPoolClient::NewImage& image) {
  // The writers of a shared volume would pass the lock back and forth.
  constexpr std::uint64_t kWithLock =
      RBD_FEATURE_EXCLUSIVE_LOCK | RBD_FEATURE_OBJECT_MAP | RBD_FEATURE_FAST_DIFF;
  rbd_image_options_t options = nullptr;
  rbd_image_options_create(&options);
  rbd_image_options_set_uint64(options, RBD_IMAGE_OPTION_FORMAT, 2);
  rbd_image_options_set_uint64(
      options, RBD_IMAGE_OPTION_FEATURES,
      RBD_FEATURE_LAYERING | RBD_FEATURE_DEEP_FLATTEN | (image.shared ? 0 : kWithLock));
  return {options, rbd_image_options_destroy};
}

class HiddenImage final : public RbdDraft {
 public:
  HiddenImage(std::shared_ptr<const Client> client, RbdPoolClient::NewImage wanted,
              std::unique_ptr<Presence> presence)
      : client_(std::move(client)), wanted_(std::move(wanted)), presence_(std::move(presence)) {}

  // What this fails to remove, a later tidy_image() does.
  ~HiddenImage() override {
    handle_.reset();
    if (published_) return;
    const auto id = id_of(*client_, hidden_);
    if (!id || id->empty() || !mark_deleted(*client_, *id, hidden_)) return;
    RbdCall unwatched;
    static_cast<void>(tidy_image(*client_, *id, unwatched));
  }

  Result<> create() {
    const int returned = rbd_create4(client_->pool.get(), hidden_.c_str(), wanted_.size_bytes,
                                     options_for(wanted_).get());
    if (returned == -EINVAL) {
      return fail(Errc::kInvalidArgument,
                  "Ceph refuses an image of {} bytes here; it may be too large, or the pool may "
                  "not be meant for RBD",
                  wanted_.size_bytes);
    }
    FARBLOCK_TRY(check(returned, "create the image"));
    return assign(id_, id_of(*client_, hidden_));
  }

  Result<> clone(const RbdPoolClient::Origin& origin, RbdCall& call) {
    const auto parent = name_of(*client_, origin.image_id);
    FARBLOCK_TRY(parent);
    const Options options = options_for(wanted_);
    rbd_image_options_set_uint64(options.get(), RBD_IMAGE_OPTION_CLONE_FORMAT, 2);
    rados_ioctx_t pool = client_->pool.get();
    FARBLOCK_TRY(check(rbd_clone3(pool, parent->c_str(), origin.snapshot.c_str(), pool,
                                  hidden_.c_str(), options.get()),
                       "clone the image"));
    ++call.steps;
    FARBLOCK_TRY(assign(id_, id_of(*client_, hidden_)));
    const auto layers = read_layers(*client_, layer_id(*client_, id_));
    FARBLOCK_TRY(layers);

    // First down to the origin's size, or else what follows that in the parent would show.
    std::uint64_t size_bytes = layers->front().size_bytes;
    for (const std::uint64_t next : {std::min(origin.size_bytes, size_bytes), wanted_.size_bytes}) {
      if (std::exchange(size_bytes, next) == next) continue;
      FARBLOCK_TRY(open());
      FARBLOCK_TRY(
          check(rbd_resize2(handle_.get(), next, true, count_step, &call), "resize the clone"));
    }
    // A snapshot leaves room for one more, so that its clones never need a copy of their own.
    const std::size_t parents = layers->size() - 1;
    if (parents + (wanted_.is_snapshot ? 1 : 0) <= kMaxParents) return {};
    FARBLOCK_TRY(open());
    return check(rbd_flatten_with_progress(handle_.get(), count_step, &call), "flatten the clone");
  }

  [[nodiscard]] const std::string& id() const override { return id_; }

  Result<> write(std::uint64_t offset_bytes, Bytes data) override {
    FARBLOCK_TRY(open());
    const ssize_t written =
        rbd_write(handle_.get(), offset_bytes, data.size(), text_of(data).data());
    FARBLOCK_TRY(check(static_cast<int>(std::min<ssize_t>(written, 0)), "write the image"));
    if (std::cmp_less(written, data.size())) return fail(Errc::kIo, "the image has been shrunk");
    return {};
  }

  Result<> publish(RbdCall& call) override {
    handle_.reset();
    FARBLOCK_TRY(replace_metadata());
    if (call.abandoned) return fail(Errc::kCancelled, "it has timed out");
    Result<> named = rbd::publish(*client_, id_, hidden_, wanted_.name);
    if (!named && named.error().code == Errc::kNotFound) {
      return fail(Errc::kBusy,
                  "another target has removed the unfinished image, since this one was silent for "
                  "too long; try again");
    }
    published_ = named.has_value();
    return named;
  }

 private:
  Result<> open() {
    const std::lock_guard lock(open_mutex_);
    return handle_ ? Result<>() : assign(handle_, open_by_id(*client_, id_, false));
  }

  // A clone has copies of its parent's settings and claim. They name that image, and count for no
  // other.
  Result<> replace_metadata() {
    const auto header = read_header(*client_, id_);
    FARBLOCK_TRY(header);
    return change_header(*client_, id_, "store the volume's settings", [&](rados_write_op_t write) {
      for (const auto& [key, value] : header->metadata) {
        if (key.starts_with("farblock.")) call(write, "metadata_remove", encoded(key));
      }
      call(write, "metadata_set",
           encoded32(1) + encoded(rbd_settings_key(id_)) + encoded(wanted_.settings));
    });
  }

  const std::shared_ptr<const Client> client_;
  const RbdPoolClient::NewImage wanted_;
  const std::unique_ptr<Presence> presence_;
  const std::string hidden_ =
      new_rbd_name(kRbdDraftPrefix, {rados_get_instance_id(client_->rados.get()), wanted_.name});
  std::string id_;
  std::mutex open_mutex_;
  ImageHandle handle_{nullptr, rbd_close};
  bool published_ = false;
};

}  // namespace

Result<std::unique_ptr<RbdDraft>> begin_draft(const std::shared_ptr<const Client>& client,
                                              const RbdPoolClient::NewImage& image,
                                              const std::optional<RbdPoolClient::Origin>& origin,
                                              RbdCall& call) {
  auto presence = Presence::announce(*client);
  FARBLOCK_TRY(presence);
  auto draft = std::make_unique<HiddenImage>(client, image, std::move(*presence));
  FARBLOCK_TRY(origin ? draft->clone(*origin, call) : draft->create());
  return std::unique_ptr<RbdDraft>(std::move(draft));
}

}  // namespace farblock::volume::rbd
