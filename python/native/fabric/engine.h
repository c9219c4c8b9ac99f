// One domain with its worker, its background thread, its listeners and its connections.
#pragma once

#include <string>

#include "connection.h"
#include "driver.h"

namespace farblock::fabric::python {

class Accept;
class Acceptor;

/// Its background thread keeps it alive until close() has taken effect.
class Engine {
 public:
  static Result<std::shared_ptr<Engine>> start(const Domain& domain);
  Engine(const Domain& of, std::unique_ptr<Worker> worker)
      : domain(of), driver(std::move(worker)) {}

  /// Begins to close everything, and never blocks. Thread: any.
  void close() { driver.stop(); }
  /// Closes every engine of this process, and waits a moment for them. For the interpreter's exit.
  static void close_all();

  const Domain domain;
  Driver driver;

  // The rest needs the turn.

  /// The error for a new task, once the domain is closing.
  [[nodiscard]] std::optional<Error> refusal() const;
  /// Ends `closer` when the domain has closed.
  void report_closed_to(std::shared_ptr<Task> closer);

  Connections connections;
  std::unordered_set<std::shared_ptr<Acceptor>> acceptors;

 private:
  void run();
  void finish_closers();

  bool closing_ = false;
  bool closed_ = false;
  std::vector<std::shared_ptr<Task>> closers_;
};

/// A listener that accepts every client at once, as a socket does, and keeps the connections until
/// Python asks for them. Thread: one that has the turn.
class Acceptor : public std::enable_shared_from_this<Acceptor> {
 public:
  Acceptor(Engine& engine, EndpointSettings settings, std::size_t backlog)
      : engine_(engine), settings_(std::move(settings)), backlog_(backlog) {}

  /// Returns the address. An empty one lets the provider choose.
  Result<std::string> listen(const std::string& address, ListenOptions options);
  /// Also closes the connections that nobody has asked for.
  void close();

 private:
  friend class Accept;
  void on_request(Request request);
  void hand_out();

  Engine& engine_;
  const EndpointSettings settings_;
  const std::size_t backlog_;
  std::optional<Listener> listener_;
  std::deque<std::shared_ptr<Connection>> ready_;
  std::deque<std::shared_ptr<Accept>> waiting_;
};

class Accept final : public Task {
 public:
  explicit Accept(std::shared_ptr<Acceptor> acceptor) : acceptor_(std::move(acceptor)) {}
  void start() override;
  void cancel() override;
  [[nodiscard]] bool receives() const override { return true; }

  std::shared_ptr<Connection> connection;

 private:
  const std::shared_ptr<Acceptor> acceptor_;
};

class Connect final : public Task {
 public:
  Connect(Engine& engine, std::string address, EndpointSettings settings, ConnectOptions options)
      : connection(std::make_shared<Connection>(settings.max_message_bytes)),
        engine_(engine),
        address_(std::move(address)),
        settings_(std::move(settings)),
        options_(std::move(options)) {}
  void start() override;
  void cancel() override;

  const std::shared_ptr<Connection> connection;

 private:
  Engine& engine_;
  const std::string address_;
  const EndpointSettings settings_;
  ConnectOptions options_;
};

class CloseEngine final : public Task {
 public:
  explicit CloseEngine(Engine& engine) : engine_(engine) {}
  void start() override {
    engine_.close();
    engine_.report_closed_to(shared_from_this());
  }

 private:
  Engine& engine_;
};

}  // namespace farblock::fabric::python
