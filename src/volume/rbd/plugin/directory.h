// Gives and takes the names of images, so that a kill leaves each name whole or absent.
//
// An image's name is stored twice: in the pool's directory, which lists it, and in an id object,
// which opens it. The directory decides. librbd's rename does not say how far it came, and leaves
// an id object that blocks the name if it is interrupted.
#pragma once

#include <string>

#include "client.h"

namespace farblock::volume::rbd {

inline constexpr const char* kDirectory = "rbd_directory";

/// These return an empty string if the directory has no such image.
Result<std::string> id_of(const Client& client, const std::string& name);
Result<std::string> name_of(const Client& client, const std::string& id);

/// Whether opening `name` gives that image.
Result<bool> leads_to(const Client& client, const std::string& name, const std::string& id);
/// Removes the id object of `name`, if it is that image's.
Result<> forget_name(const Client& client, const std::string& name, const std::string& id);

/// Gives a hidden image the name of a volume.
/// Errors: kBusy if another image has it; kNotFound if the image is not called `hidden` any more.
Result<> publish(const Client& client, const std::string& id, const std::string& hidden,
                 const std::string& name);
/// Gives an image a hidden name. Errors: kNotFound if it is not called `name` any more.
Result<> hide(const Client& client, const std::string& id, const std::string& name,
              const std::string& hidden);
/// Hides a draft for good, and returns its new name. Errors: as of hide().
Result<std::string> mark_deleted(const Client& client, const std::string& id,
                                 const std::string& draft);

/// While this exists, no target takes the client's drafts for abandoned.
class Presence {
 public:
  static Result<std::unique_ptr<Presence>> announce(const Client& client);
  /// Whether that client has one. It counts as present for 30 s after it was killed.
  static Result<bool> of(const Client& asking, std::uint64_t client_id);

  Presence(const Client& client, std::uint64_t watch) : client_(client), watch_(watch) {}
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;
  ~Presence();

 private:
  const Client& client_;
  const std::uint64_t watch_;
};

}  // namespace farblock::volume::rbd
