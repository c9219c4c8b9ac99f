// Which NVMe hosts get in, and what they may do with each volume.
#pragma once

#include <optional>
#include <string>

#include "export/on_demand/offers.h"
#include "protocol/nvme/connect.h"
#include "target/nvmf/control.h"

namespace farblock::target::nvmf {

/// What is known of the host at the other end of one queue.
struct Host {
  ConnectionInfo link;
  nvme::ConnectData names;      ///< From its Connect command.
  std::optional<NamedKey> key;  ///< The last one that it has proved.
  bool uses_tls = false;

  [[nodiscard]] std::string key_name() const { return key ? key->name : ""; }
  [[nodiscard]] bool wants_discovery() const { return names.subsystem_nqn == nvme::kDiscoveryNqn; }
  [[nodiscard]] exports::Peer peer() const;
};

/// The listener and the IP addresses of both ends. It is the same when a host reconnects.
std::string path_of(const ConnectionInfo& link);

class Admission {
 public:
  /// `offers` must outlive it.
  explicit Admission(const exports::Offers& offers) : offers_(offers) {}

  void set_access(const AccessConfig& access);
  [[nodiscard]] const AccessConfig& access() const { return access_; }
  [[nodiscard]] bool has_keys() const { return !access_.keys.empty(); }

  /// The checks that are the same for every subsystem. On a target with keys, a host that has
  /// proved none passes, and has the right to no volume but those that list it.
  /// Errors: kAccessDenied.
  [[nodiscard]] Result<> check(const Host& host, const Port& port) const;

  /// Whether the volume's hosts= lets this host in with no key.
  [[nodiscard]] bool is_listed(const Host& host, const std::string& volume) const;
  [[nodiscard]] bool is_listed_anywhere(const Host& host) const;
  [[nodiscard]] bool may_use(const Host& host, const std::string& volume) const;
  [[nodiscard]] bool may_use(const Host& host, const volume::PoolEntry& entry) const;
  [[nodiscard]] bool may_write(const Host& host, const std::string& volume) const;

  /// Empty unless the volume has nqn=.
  [[nodiscard]] const std::string& chosen_nqn(const std::string& volume) const;

 private:
  [[nodiscard]] const NvmeAccess& options_of(const std::string& volume) const;
  [[nodiscard]] bool is_among(const Host& host, const std::vector<std::string>& hosts) const;
  [[nodiscard]] exports::Right right_of(const Host& host, const std::string& volume) const;
  /// `of_key` is the right that the volume gives the host's key.
  [[nodiscard]] exports::Right right_of(const Host& host, const std::vector<std::string>& hosts,
                                        exports::Right of_key) const;
  [[nodiscard]] exports::Right right_of(const Host& host, const volume::PoolEntry& entry) const;

  const exports::Offers& offers_;
  AccessConfig access_;
  exports::Acl acl_;
};

}  // namespace farblock::target::nvmf
