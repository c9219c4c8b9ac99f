// Turns the arguments of an endpoint's methods into calls. Thread: one with the GIL.
#pragma once

#include "call.h"

namespace farblock::fabric::python {

/// The native part of farblock.fabric.Endpoint. A peer's region is given as its descriptor.
class EndpointObject {
 public:
  using NewCall = std::unique_ptr<Call>;

  /// A buffer, its native part if it is a Region, and how its caller waits.
  struct Local {
    PyObject* object;
    const RegionObject* as_region;
    Waiting waiting;
  };

  EndpointObject(std::shared_ptr<DomainHandle> domain, std::shared_ptr<Connection> connection)
      : domain_(std::move(domain)), connection_(std::move(connection)) {}
  EndpointObject(const EndpointObject&) = delete;
  EndpointObject& operator=(const EndpointObject&) = delete;
  ~EndpointObject() { domain_->close_later(std::move(connection_)); }

  [[nodiscard]] const PeerFacts& peer() const { return connection_->peer; }

  /// `tag` and `header` may be None.
  NewCall send(PyObject* data, PyObject* tag, PyObject* header);
  /// Its result is the tag, the header, and the payload or its size. `buffer` may be None.
  NewCall receive(MessageKind kind, PyObject* tag, PyObject* mask, PyObject* buffer);

  NewCall transfer(Transfer::Kind kind, std::string_view region, PyObject* offset, Local local,
                   bool then_flush);
  /// `regions` is one descriptor, or one for each range.
  NewCall batch(Transfer::Kind kind, std::string_view regions, PyObject* offsets, Local local,
                PyObject* sizes, PyObject* buffer_offsets, bool then_flush);
  /// For the atomics, and for a persistent flush, whose `value` is its size.
  NewCall on_range(Transfer::Kind kind, std::string_view region, PyObject* offset, PyObject* value,
                   PyObject* desired);
  NewCall flush();

  /// Null in a child of fork(), which leaves the connection to its parent.
  NewCall close();
  void abort();

 private:
  std::shared_ptr<Transfer> make_transfer(Transfer::Kind kind, std::string_view regions);
  std::shared_ptr<LocalBuffer> borrow(Transfer::Kind kind, Local local);
  NewCall call_with(std::shared_ptr<Transfer> transfer, std::shared_ptr<LocalBuffer> buffer,
                    Transfer::Kind kind);

  const std::shared_ptr<DomainHandle> domain_;
  std::shared_ptr<Connection> connection_;
};

}  // namespace farblock::fabric::python
