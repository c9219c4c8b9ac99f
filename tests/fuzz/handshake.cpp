// The proof of a key in its three forms: TLS on `tcp`, notes on `shm`, and the core's frames. Two
// clients come in turn, so that what the first sent can be replayed for the second. Also key files.
#include <sys/stat.h>

#include "fuzz/pair.h"
#include "fuzz/tampering_provider.h"
#include "os/error.h"

namespace farblock::fuzz {
namespace {

Key key_of(std::uint8_t number) {
  return Key::from_secret(std::array<std::byte, kKeyBytes>{std::byte{number}});
}

// Who has which key.
class Cast {
 public:
  explicit Cast(Input& input) : input_(input) {
    if (!input.rarely()) admitted = {{"first", *held()[0]}, {"second", *held()[1]}};
  }

  /// Chooses the next client's.
  const std::optional<Key>& next_key() {
    const std::size_t which = input_.below(held().size());
    welcome = admitted.empty() ? !held()[which] : which < admitted.size();
    return held()[which];
  }

  std::vector<NamedKey> admitted;
  bool welcome = false;

 private:
  static const std::array<std::optional<Key>, 4>& held() {
    static const std::array<std::optional<Key>, 4> keys = {key_of(1), key_of(2), key_of(3), {}};
    return keys;
  }

  Input& input_;
};

void prove_over(Input& input, std::string_view scheme) {
  Cast cast(input);
  Pair pair(input, scheme, cast.admitted);
  for (int clients = 0; clients < 2 && !input.empty(); ++clients) {
    const std::optional<Key>& key = cast.next_key();
    pair.connect(key, cast.welcome);
    for (std::size_t rounds = input.below(8); rounds > 0; --rounds) pair.shake();
    for (std::size_t steps = input.below(8); steps > 0; --steps) pair.step();
    pair.finish();
  }
}

void prove_in_frames(Input& input) {
  struct Client final : fabric::Handler {
    explicit Client(const Cast& of) : cast(of) {}
    void on_connected(fabric::Endpoint& /*endpoint*/) override {
      require(cast.welcome || !keyed, "a client trusts no listener that lacks its key");
    }
    void on_error(fabric::Endpoint& /*endpoint*/, const Error& error) override {
      require_clean(error.message);
    }
    const Cast& cast;
    bool keyed = false;
  };

  Cast cast(input);
  Client client(cast);
  fabric::Handler server;
  const auto worker = must(fabric::Worker::create(open_tampering_domain(input)));
  fabric::ListenOptions options;
  if (!cast.admitted.empty()) must(options.keys.replace(cast.admitted));
  options.on_request = [&](fabric::Request request) {
    require(cast.welcome || cast.admitted.empty(), "only a key's holder gets as far as a request");
    if (request.accept(server) && request.key()) reach("frames");
  };
  const fabric::Listener listener = must(worker->listen(options));
  for (int clients = 0; clients < 2; ++clients) {
    const std::optional<Key>& key = cast.next_key();
    client.keyed = key.has_value();
    must(worker->connect(listener.address(), client, {.key = key}));
    while (worker->poll()) continue;
  }
}

void load_key(Input& input) {
  const os::Fd file(memfd_create("key", MFD_CLOEXEC));
  const Bytes text = input.rest();
  require(fchmod(file.get(), S_IRUSR) == 0 &&
              std::cmp_equal(write(file.get(), text.data(), text.size()), text.size()),
          "a memfd can be written");
  const auto key = Key::load(fmt::format("/proc/self/fd/{}", file.get()));
  key ? reach("key file") : require_clean(key.error().message);
}

}  // namespace

void fuzz_handshake(Input& input) {
  switch (input.below(4)) {
    case 0: return prove_over(input, "tcp");
    case 1: return prove_over(input, "shm");
    case 2: return prove_in_frames(input);
    default: return load_key(input);
  }
}

}  // namespace farblock::fuzz
