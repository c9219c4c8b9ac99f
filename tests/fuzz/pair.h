// Two real fabric endpoints, each of them hostile, with a hostile wire between them.
#pragma once

#include "fuzz/party.h"

namespace farblock::fuzz {

class Pair {
 public:
  Pair(Input& input, std::string_view scheme, const std::vector<NamedKey>& keys = {})
      : input_(input),
        listener_(listen(Host::of(scheme, 1), keys)),
        wire_(listener_.address()),
        parties_{{{input, Host::of(scheme, 0), Host::of(scheme, 1), wire_},
                  {input, Host::of(scheme, 1), Host::of(scheme, 0), wire_}}} {}

  /// `welcome`: whether its key is what the listener asks for.
  void connect(const std::optional<Key>& key, bool welcome) {
    welcome_ = welcome;
    client_keyed_ = key.has_value();
    Party& client = parties_[0];
    client.endpoint = must(client.host.worker->connect(wire_.address(), client,
                                                       {.endpoint = client.options(), .key = key}));
  }

  void settle() {
    for (int rounds = 0, quiet = 0; rounds < 64 && quiet < 2; ++rounds) {
      const bool moved = wire_.pump();
      const bool first = parties_[0].host.poll();
      quiet = parties_[1].host.poll() || first || moved ? 0 : quiet + 1;
    }
  }

  void step() {
    Party& party = input_.among(parties_);
    switch (input_.below(16)) {
      case 0:
      case 1: return settle();
      case 2:
      case 3:
      case 4: wire_.pump(); [[fallthrough]];
      case 5: party.host.poll(); return;
      case 6: party.host.worker->submit(); return wire_.tamper(input_);
      case 7:
      case 9: return party.forge();
      case 10:
      case 11: return intercept(&party - parties_.data());
      case 12: party.prepare(); return settle();
      default: return party.post();
    }
  }

  /// One round of a handshake.
  void shake() {
    for (Party& party : parties_) {
      party.host.poll();
      party.host.poll();
      while (input_.byte() >= 192) input_.flip() ? party.forge() : wire_.tamper(input_);
      if (input_.byte() < 224) wire_.pump();
    }
  }

  /// No deadline is needed for a connection to end once its peer has gone.
  void finish() {
    settle();
    require(welcome_ || !client_keyed_ || !parties_[0].connected,
            "a client trusts no listener that lacks its key");
    for (Party& party : parties_) {
      if (party.endpoint != nullptr) party.endpoint->abort();
    }
    wire_.cut();
    const TimePoint deadline = os::now() + std::chrono::minutes(1);
    do {
      settle();
      require(os::now() < deadline, "an endpoint that is aborted closes");
    } while (parties_[0].endpoint != nullptr || parties_[1].endpoint != nullptr);
    for (Party& party : parties_) {
      party.connected = false;
      party.host.tidy();
    }
  }

 private:
  // Damages one frame of an operation's exchange, where it has the context to be believed.
  void intercept(std::size_t sender) {
    parties_[sender].post();
    parties_[sender].host.worker->submit();
    for (std::size_t hops = input_.below(4); hops > 0; --hops) {
      wire_.pump();
      sender = 1 - sender;
      parties_[sender].host.poll();
    }
    wire_.damage_latest(sender, input_);
    settle();
  }

  fabric::Listener listen(const Host& host, const std::vector<NamedKey>& keys) {
    fabric::ListenOptions options;
    if (!keys.empty()) must(options.keys.replace(keys));
    options.on_request = [this, open = keys.empty()](fabric::Request request) {
      require(welcome_ || open, "only the holder of a key gets as far as a request");
      if (request.key()) reach(request.worker().domain().scheme() == "tcp" ? "tls" : "notes");
      Party& server = parties_[1];
      if (input_.rarely() || server.endpoint != nullptr) return;
      server.endpoint = request.accept(server, server.options()).value_or(nullptr);
    };
    return must(host.worker->listen(options));
  }

  Input& input_;
  const fabric::Listener listener_;
  Wire wire_;
  std::array<Party, 2> parties_;
  bool welcome_ = false;
  bool client_keyed_ = false;
};

}  // namespace farblock::fuzz
