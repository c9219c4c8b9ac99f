// The fabric's memory: domains, registered regions, and the descriptors that peers use for them.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "farblock/result.h"

namespace farblock::fabric {

namespace detail {
class DomainState;
struct RegionHead;
struct Internals;
}  // namespace detail

/// What peers may do with a region. Its owner may always use it in operations.
enum class Access : std::uint8_t { kLocal = 0, kRead = 1, kWrite = 2, kReadWrite = 3 };

constexpr bool allows(Access granted, Access wanted) {
  return (static_cast<unsigned>(wanted) & ~static_cast<unsigned>(granted)) == 0;
}

/// A range of our own memory. Reads and writes need one that came from a Region of the endpoint's
/// domain. Messages take any memory. Every operation refuses a slice whose Region is gone.
struct Slice {
  Slice() = default;
  Slice(const void* start, std::size_t length_bytes, const detail::RegionHead* owner = nullptr)
      : data(static_cast<std::byte*>(const_cast<void*>(start))),
        size_bytes(length_bytes),
        region(owner) {}
  /// The bytes of a span of plain values. A span of spans or string views is a list, and refused.
  template <typename T, std::size_t kCount>
  requires(!std::is_same_v<std::remove_const_t<T>, Slice> && std::is_trivially_copyable_v<T> &&
           !std::ranges::enable_borrowed_range<std::remove_const_t<T>>)
      Slice(std::span<T, kCount> values)
      : Slice(values.data(), values.size_bytes()) {}

  std::byte* data = nullptr;
  std::size_t size_bytes = 0;
  const detail::RegionHead* region = nullptr;
};

/// The limit on the slices of one operation.
inline constexpr std::size_t kMaxSlices = 32;

/// An argument: one slice, a std::span of bytes, `{data, size}`, `{a, b}`, or a container of
/// slices. The list itself is copied by the call.
class Slices : public std::span<const Slice> {
 public:
  Slices() {}
  Slices(const Slice& one) : span(&one, 1) {}
  template <typename List, typename = decltype(std::span<const Slice>(std::declval<const List&>()))>
  Slices(const List& list) : span(list) {}
  Slices(const Slice* first, std::size_t count) : span(first, count) {}

  // These hold the list themselves, so that a variable of this type does not point to a temporary.
  Slices(Slice&& one) { hold({&one, 1}); }
  Slices(std::initializer_list<Slice> list) { hold({list.begin(), list.size()}); }
  Slices(const void* start, std::size_t length_bytes) : Slices{Slice(start, length_bytes)} {}
  template <typename T, std::size_t kCount>
  requires std::is_constructible_v<Slice, std::span<T, kCount>> Slices(std::span<T, kCount> values)
      : Slices{Slice(values)} {}

  Slices(const Slices& other) : span(other) { *this = other; }
  Slices& operator=(const Slices& other) {
    if (this == &other) return *this;
    span::operator=(other);
    if (other.data() == other.room_.slices) hold(other);
    return *this;
  }
  ~Slices() = default;

 private:
  void hold(std::span<const Slice> list) {
    const Slice refused(nullptr, 1);
    if (list.size() > kMaxSlices) list = {&refused, 1};
    std::uninitialized_copy(list.begin(), list.end(), room_.slices);
    span::operator=({room_.slices, list.size()});
  }

  union Room {
    Room() {}  // Left uninitialised: one is made for every post.
    Slice slices[kMaxSlices];
  } room_;
};

/// Identifies a peer's region. It is a plain value, the same on every provider and safe in any
/// thread. Anyone who has it and is connected to the region's domain has its rights.
struct RemoteRegion {
  using Descriptor = std::array<std::byte, 32>;

  /// The portable form, to send in private data or a message.
  [[nodiscard]] Descriptor serialize() const;
  /// Errors: kInvalidArgument if `descriptor` is cut short or is something else.
  static Result<RemoteRegion> parse(std::span<const std::byte> descriptor);

  struct Key {
    std::uint64_t id = 0;
    std::uint64_t secret = 0;
    bool operator==(const Key&) const = default;
  };

  Key key{};
  std::uint64_t size_bytes = 0;
  Access access = Access::kLocal;
  bool persistent = false;
};

/// Registered memory. Thread: any.
class Region {
 public:
  Region() = default;
  /// Leaves `other` empty, and every operation refuses the slices that it then gives.
  Region(Region&& other) noexcept;
  Region& operator=(Region&& other) noexcept;
  /// Starts to withdraw the region. Memory that the domain allocated or mapped stays until local
  /// operations and peers are done with it. Free your own memory only after withdraw() has returned
  /// kOk; an endpoint whose operations still use it now fails with kInvalidArgument.
  ~Region();

  explicit operator bool() const { return !bytes_.empty(); }
  [[nodiscard]] std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] std::size_t size_bytes() const { return bytes_.size(); }

  /// A range that is not inside the region gives a slice that every operation refuses.
  [[nodiscard]] Slice slice(std::size_t offset_bytes, std::size_t length_bytes) const {
    const bool inside = offset_bytes <= size_bytes() && length_bytes <= size_bytes() - offset_bytes;
    return inside ? Slice(data() + offset_bytes, length_bytes, state_.get()) : Slice(nullptr, 1);
  }
  [[nodiscard]] Slice slice() const { return slice(0, size_bytes()); }

  [[nodiscard]] RemoteRegion remote() const;

  /// Takes every peer's access away, without blocking. A peer's later operations on the region fail
  /// with kAccessDenied, and its connection goes on.
  /// Returns: kOk once nothing can touch the memory. kBusy while an operation of ours uses it, a
  ///   posted receive too, or a peer is in mid-access or has yet to drop its RDMA key: keep the
  ///   worker polling, or close the endpoint, and call again.
  Errc withdraw();

 private:
  friend struct detail::Internals;
  std::shared_ptr<detail::RegionHead> state_;
  std::span<std::byte> bytes_;
};

struct RegionOptions {
  Access access = Access::kLocal;
  /// The file that the memory is a shared mapping of, if any. With it, a peer on `shm` reaches the
  /// memory directly. The region keeps a duplicate. If the memory is not such a mapping at that
  /// offset, the log says so, and peers reach it as they do the heap.
  int fd = -1;
  std::uint64_t fd_offset_bytes = 0;
  /// Allows persistent flushes. Needs the right `fd` and offset, of a file on stable storage.
  bool persistent = false;
  /// Set it to false for memory whose pages someone may take away, as a balloon does to a guest's.
  /// A device that has pinned such a page goes on using the old one. So where the provider would
  /// have to pin the memory, it is refused with kUnsupported.
  bool may_pin = true;
};

struct DomainOptions {
  /// `rdma`: a device's name or PCI address. Empty: it follows from each address.
  std::string device{};
  std::optional<std::uint8_t> traffic_class{};  ///< `rdma` over RoCE.
  std::optional<std::uint8_t> service_level{};  ///< `rdma` over InfiniBand, 0 to 15.
  /// `rdma`: a worker's endpoints share one pool of receive buffers.
  bool shared_receive_queue = false;
  LogCallback log{};
  /// `rdma`, but not iWARP: how long the device waits before it sends a lost packet again. It is
  /// rounded up to 4.096 µs times a power of two. Seven such waits in a row end the connection.
  /// Empty: 67 ms.
  std::optional<std::chrono::milliseconds> ack_timeout{};
  /// `rdma`: lets the device write to the domain's regions out of order, which is faster on some
  /// machines. A completion or a message still proves that all earlier data is there, but two
  /// writes to one place may swap. So leave it off where regions take atomic writes. A Disk turns
  /// it on.
  bool relaxed_ordering = false;
};

/// One provider, and the regions that its workers' peers can reach. Copies name the same domain.
/// Thread: any. Its calls may block.
/// Fork: in a child, the calls of a domain and of all that was made from it fail with
///   kDisconnected, and their destructors do nothing. On `shm` and `tcp` it can open its own.
class Domain {
 public:
  Domain(const Domain&) = default;  // In place of a move too, so that no Domain is ever empty.
  Domain& operator=(const Domain&) = default;
  ~Domain() = default;

  /// `address` is any address of the provider, or only its scheme: "shm", "tcp", "rdma" or "ucx".
  /// With a host, `rdma` uses just the device that reaches it.
  /// Errors: kInvalidArgument; kUnsupported or kNotFound if the provider cannot work here.
  static Result<Domain> open(std::string_view address, DomainOptions options = {});

  /// "shm", "tcp", "rdma" or "ucx".
  [[nodiscard]] std::string_view scheme() const;
  /// Whether its workers open TCP ports through which anyone, with or without a key, can read this
  /// process's memory or crash it. Only `ucx` does, where it has no RDMA device. Opening a domain
  /// opens no port yet.
  [[nodiscard]] bool exposes_memory() const;

  /// Allocates zeroed memory, of the kind that is fastest on this provider.
  [[nodiscard]] Result<Region> allocate(std::size_t size_bytes,
                                        Access access = Access::kLocal) const;

  /// Registers any memory of the caller's: heap, stack or a mapping.
  /// Errors: kNoResources, naming the locked-memory limit if that is the cause.
  [[nodiscard]] Result<Region> register_memory(std::span<std::byte> memory,
                                               const RegionOptions& options = {}) const;

  /// Maps the first `size_bytes` of a file, which is created or extended if need be. The region is
  /// persistent unless the file lives in RAM.
  [[nodiscard]] Result<Region> map_file(const std::string& path, std::size_t size_bytes,
                                        Access access) const;

 private:
  friend struct detail::Internals;
  Domain() = default;
  std::shared_ptr<detail::DomainState> state_;
};

}  // namespace farblock::fabric
