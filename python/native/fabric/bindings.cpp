// The classes behind farblock.fabric. Most methods return a call, which Python runs or awaits.
#include "module.h"  // Python.h must come first.

#include "endpoint.h"

namespace farblock::fabric::python {
namespace {

using DomainRef = std::shared_ptr<DomainHandle>;
using NewCall = EndpointObject::NewCall;

PyTypeObject* region_type = nullptr;

struct ListenerObject {
  ListenerObject(DomainRef its_domain, std::shared_ptr<Acceptor> its_acceptor)
      : domain(std::move(its_domain)), acceptor(std::move(its_acceptor)) {}
  ListenerObject(const ListenerObject&) = delete;
  ListenerObject& operator=(const ListenerObject&) = delete;
  ~ListenerObject() { domain->close_later(std::move(acceptor)); }

  DomainRef domain;
  std::shared_ptr<Acceptor> acceptor;
  KeyRing keys;
  std::string address;
};

std::uint32_t to_small_number(py::handle object, const char* name) {
  const std::uint64_t number = to_number(object.ptr(), name);
  if (number > UINT32_MAX) raise({Errc::kInvalidArgument, std::string(name) + " is too large"});
  return static_cast<std::uint32_t>(number);
}

// Takes what EndpointOptions._unpack() returns.
EndpointSettings to_settings(const py::tuple& fields, py::handle private_data) {
  EndpointSettings settings;
  settings.options.depth = to_small_number(fields[0], "depth");
  settings.options.timeout = to_milliseconds(fields[1].cast<double>(), "timeout");
  settings.options.keep_alive = to_milliseconds(fields[2].cast<double>(), "keep_alive");
  settings.max_message_bytes = to_number(py::handle(fields[3]).ptr(), "max_message_size");
  const BufferView view(private_data.ptr(), BufferView::kReadable);
  if (view.bytes().size() > kMaxPrivateDataBytes) {
    raise({Errc::kInvalidArgument, "private_data has at most " +
                                       std::to_string(kMaxPrivateDataBytes) +
                                       " bytes; send the rest in a message"});
  }
  settings.private_data.assign(reinterpret_cast<const char*>(view.bytes().data()),
                               view.bytes().size());
  return settings;
}

void replace_keys(ListenerObject& listener, const py::list& pairs) {
  static_cast<void>(listener.domain->engine());
  std::vector<NamedKey> keys;
  for (const py::handle item : pairs) {
    const auto pair = item.cast<py::tuple>();
    const std::optional<Key> key = to_key(pair[1]);
    if (!key) raise(PyExc_TypeError, "keys takes farblock.Key objects, not None");
    keys.push_back({pair[0].cast<std::string>(), *key});
  }
  check(listener.keys.replace(keys));
}

const Domain& open_domain_of(const DomainHandle& handle) {
  const Domain& domain = handle.engine()->domain;
  if (handle.closed) raise({Errc::kInvalidArgument, "the domain has been closed"});
  return domain;
}

Object wrap_endpoint(const DomainRef& domain, const std::shared_ptr<Connection>& connection) {
  return Object(py::cast(std::make_unique<EndpointObject>(domain, connection)).release().ptr());
}

DomainRef open_domain(const std::string& address, py::handle rdma) {
  const DomainOptions options = to_domain_options(rdma);
  const Domain domain = check(without_gil([&] { return Domain::open(address, options); }));
  // With the GIL, so that no thread of Python's forks in the middle of it.
  return std::make_shared<DomainHandle>(check(Engine::start(domain)));
}

std::unique_ptr<ListenerObject> listen_on(const DomainRef& domain, const std::string& address,
                                          const py::tuple& fields, py::handle private_data,
                                          py::handle keys, py::handle backlog, py::handle mode,
                                          const std::string& group) {
  Engine& engine = *domain->engine();
  auto acceptor = std::make_shared<Acceptor>(engine, to_settings(fields, private_data),
                                             to_number(backlog.ptr(), "backlog"));
  auto listener = std::make_unique<ListenerObject>(domain, acceptor);
  if (!keys.is_none()) replace_keys(*listener, keys.cast<py::list>());
  const ListenOptions options{.keys = listener->keys,
                              .socket_mode = to_small_number(mode, "socket_mode"),
                              .socket_group = group};
  Result<std::string> bound;
  without_gil([&] { engine.driver.call([&] { bound = acceptor->listen(address, options); }); });
  listener->address = check(std::move(bound));
  return listener;
}

NewCall connect_to(const DomainRef& domain, const std::string& address, const py::tuple& fields,
                   py::handle private_data, py::handle key, double timeout,
                   const std::string& source, py::handle client_id) {
  const ConnectOptions options{.timeout = to_milliseconds(timeout, "timeout"),
                               .source = source,
                               .client_id = to_number(client_id.ptr(), "client_id"),
                               .key = to_key(key)};
  auto task = std::make_shared<Connect>(*domain->engine(), address,
                                        to_settings(fields, private_data), options);
  return std::make_unique<Call>(domain, task, nullptr,
                                [domain, task] { return wrap_endpoint(domain, task->connection); });
}

std::unique_ptr<RegionObject> map_region(const DomainHandle& handle, py::handle size, int access,
                                         const std::string& path) {
  const Domain& domain = open_domain_of(handle);
  const std::size_t size_bytes = to_number(size.ptr(), "size");
  const auto rights = static_cast<Access>(access);
  Region region = check(without_gil([&] {
    return path.empty() ? domain.allocate(size_bytes, rights)
                        : domain.map_file(path, size_bytes, rights);
  }));
  return std::make_unique<RegionObject>(std::make_shared<Memory>(std::move(region), nullptr, true),
                                        handle.regions);
}

// The only way to an object of a subclass of FabricRegion, so that none lacks its C++ value.
py::object make_region(const py::type& subclass, const py::args& arguments) {
  auto* const type = reinterpret_cast<PyTypeObject*>(subclass.ptr());
  if (PyType_IsSubtype(type, region_type) == 0) raise(PyExc_TypeError, "this is not a Region");
  py::object region = to_pybind(
      call_python([&] { return region_type->tp_base->tp_new(type, arguments.ptr(), nullptr); }));
  const py::object construct = py::type::of<RegionObject>().attr("__init__");
  const py::object all = py::make_tuple(region) + arguments;
  call_python([&] { return PyObject_CallObject(construct.ptr(), all.ptr()); });
  return region;
}

int get_region_buffer(PyObject* owner, Py_buffer* view, int flags) {
  view->obj = nullptr;
  try {
    return py::handle(owner).cast<RegionObject&>().export_to(owner, view, flags);
  } catch (const PythonError&) {
    return -1;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_BufferError, error.what());
    return -1;
  }
}

EndpointObject::Local to_local(py::handle buffer, Waiting waiting) {
  const bool is_region = PyObject_TypeCheck(buffer.ptr(), region_type) != 0;
  return {buffer.ptr(), is_region ? &buffer.cast<RegionObject&>() : nullptr, waiting};
}

// Takes: whether it writes, the descriptors, the offset or offsets, the buffer, and whether to
// flush. A batch has its sizes and buffer offsets after these.
NewCall make_move(PyObject* self, std::span<PyObject* const> arguments, Waiting waiting) {
  if ((arguments.size() != 5 && arguments.size() != 7) || !PyBytes_Check(arguments[1])) {
    raise(PyExc_TypeError, "these are not the arguments of a read or write");
  }
  auto& endpoint = py::handle(self).cast<EndpointObject&>();
  const Transfer::Kind kind = arguments[0] == Py_True ? Transfer::kWrite : Transfer::kRead;
  const std::string_view regions(PyBytes_AS_STRING(arguments[1]),
                                 static_cast<std::size_t>(PyBytes_GET_SIZE(arguments[1])));
  const EndpointObject::Local local = to_local(arguments[3], waiting);
  const bool flush = arguments[4] != Py_False;
  if (arguments.size() == 5) return endpoint.transfer(kind, regions, arguments[2], local, flush);
  return endpoint.batch(kind, regions, arguments[2], local, arguments[5], arguments[6], flush);
}

// Reads and writes bypass pybind11's dispatch, which would add a fifth to a small batch on `shm`.
template <Waiting kWaiting>
void add_fast_method(py::handle type, const char* name) {
  PyObject* (*const method)(PyObject*, PyObject* const*, Py_ssize_t) =
      [](PyObject* self, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    try {
      NewCall call = make_move(self, {arguments, static_cast<std::size_t>(count)}, kWaiting);
      if (kWaiting == Waiting::kBlocked) return call->run(std::nullopt).release();
      return py::cast(std::move(call)).release().ptr();
    } catch (const PythonError&) {
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
      return nullptr;
    }
  };
  static PyMethodDef definition{name,
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(method)),
                                METH_FASTCALL, nullptr};
  type.attr(name) = to_pybind(call_python(
      [&] { return PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition); }));
}

template <typename Number>
py::list to_list(const std::vector<Number>& numbers) {
  py::list listed;
  for (const Number number : numbers) listed.append(number);
  return listed;
}

void bind_calls(py::module_& module) {
  py::class_<LoopLink>(module, "FabricLoopLink")
      .def("fds", [](const LoopLink& link) { return to_list(link.fds()); })
      .def("poll", [](LoopLink& link) { return to_list(link.poll()); });
  py::class_<Call>(module, "FabricCall")
      .def("run",
           [](Call& call, py::handle timeout) {
             if (timeout.is_none()) return to_pybind(call.run(std::nullopt));
             return to_pybind(call.run(to_duration(timeout.cast<double>(), "timeout")));
           })
      .def("id", &Call::id)
      .def("start", &Call::start)
      .def("result", [](Call& call) { return to_pybind(call.result()); })
      .def("stop", [](Call& call, double grace) { call.stop(to_duration(grace, "grace")); });
}

void bind_regions(py::module_& module) {
  const py::custom_type_setup as_buffer([](PyHeapTypeObject* type) {
    type->as_buffer.bf_getbuffer = get_region_buffer;
    type->ht_type.tp_as_buffer = &type->as_buffer;
  });
  py::class_<RegionObject> region(module, "FabricRegion", as_buffer);
  region_type = reinterpret_cast<PyTypeObject*>(region.ptr());
  region.def(py::init(&map_region))
      .def(py::init([](const DomainHandle& handle, py::handle buffer, int access) {
        return std::make_unique<RegionObject>(
            register_object(open_domain_of(handle), buffer.ptr(), static_cast<Access>(access)),
            handle.regions);
      }))
      .def("_descriptor",
           [](const RegionObject& self) {
             const RemoteRegion::Descriptor bytes = self.memory()->region.remote().serialize();
             return py::bytes(reinterpret_cast<const char*>(bytes.data()), bytes.size());
           })
      .def("_withdraw", &RegionObject::withdraw);
  module.def("make_region", make_region);
  module.def("parse_remote_region", [](std::string_view descriptor) {
    const RemoteRegion remote = check(RemoteRegion::parse(std::as_bytes(std::span(descriptor))));
    return py::make_tuple(remote.size_bytes, static_cast<int>(remote.access), remote.persistent);
  });
}

void bind_endpoints(py::module_& module) {
  using Self = EndpointObject;
  using py::handle;
  const auto on_range = [](Transfer::Kind kind) {
    return
        [kind](Self& self, std::string_view region, handle offset, handle value, handle desired) {
          return self.on_range(kind, region, offset.ptr(), value.ptr(), desired.ptr());
        };
  };
  py::class_<Self> endpoint(module, "FabricEndpoint");
  add_fast_method<Waiting::kInLoop>(endpoint, "move");
  add_fast_method<Waiting::kBlocked>(endpoint, "move_now");
  endpoint
      .def("peer",
           [](const Self& self) {
             const PeerFacts& peer = self.peer();
             return py::make_tuple(py::bytes(peer.data), py::bytes(peer.address),
                                   py::bytes(peer.local_address), py::bytes(peer.key_name),
                                   peer.instance, peer.client_id);
           })
      .def("send", [](Self& self, handle data, handle tag,
                      handle header) { return self.send(data.ptr(), tag.ptr(), header.ptr()); })
      .def("receive",
           [](Self& self, int kind, handle tag, handle mask, handle buffer) {
             return self.receive(static_cast<MessageKind>(kind), tag.ptr(), mask.ptr(),
                                 buffer.ptr());
           })
      .def("atomic_write", on_range(Transfer::kAtomicWrite))
      .def("compare_swap", on_range(Transfer::kCompareSwap))
      .def("fetch_add", on_range(Transfer::kFetchAdd))
      .def("flush_persistent", on_range(Transfer::kFlushPersistent))
      .def("flush", &Self::flush)
      .def("close", &Self::close)
      .def("abort", &Self::abort);
}

void bind_domains(py::module_& module) {
  py::class_<ListenerObject>(module, "FabricListener")
      .def("address", [](const ListenerObject& self) { return py::bytes(self.address); })
      .def("replace_keys", replace_keys)
      .def("accept",
           [](const ListenerObject& self) {
             auto task = std::make_shared<Accept>(self.acceptor);
             return std::make_unique<Call>(self.domain, task, nullptr, [task, of = self.domain] {
               return wrap_endpoint(of, task->connection);
             });
           })
      .def("close", [](const ListenerObject& self) {
        if (self.domain->inherited()) return;
        Driver& driver = self.domain->engine()->driver;
        without_gil([&] { driver.call([&] { self.acceptor->close(); }); });
      });
  py::class_<DomainHandle, DomainRef>(module, "FabricDomain")
      .def("facts",
           [](const DomainHandle& self) {
             const Domain& domain = self.engine()->domain;
             return py::make_tuple(domain.scheme(), domain.exposes_memory());
           })
      .def("listen", listen_on)
      .def("connect", connect_to)
      .def("link_loop", [](const DomainHandle& self) { return std::make_unique<LoopLink>(self); })
      .def("close", [](const DomainRef& self) -> NewCall {
        if (self->inherited()) return nullptr;
        self->closed = true;
        return std::make_unique<Call>(self, std::make_shared<CloseEngine>(*self->engine()));
      });
  module.def("open_domain", open_domain);
}

}  // namespace
}  // namespace farblock::fabric::python

void farblock::python::bind_fabric(py::module_& module) {
  using namespace farblock::fabric::python;
  bind_calls(module);
  bind_endpoints(module);
  bind_domains(module);
  bind_regions(module);
  // This runs after all Python code, so that no daemon thread sees its domain close.
  Py_AtExit(Engine::close_all);
}
