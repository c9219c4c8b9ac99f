#include "capi/keys.h"

#include "capi/arguments.h"

namespace farblock::capi {
extern "C" {

static_assert(FARBLOCK_KEY_BYTES == kKeyBytes);

farblock_status farblock_key_load(const char* path, farblock_key** key) {
  return guard(__func__, [&] {
    farblock_key*& made = cleared(key, "key");
    return make_handle(Key::load(text_of(path, "path")), made);
  });
}

farblock_status farblock_key_generate(const char* path, farblock_key** key) {
  return guard(__func__, [&] {
    farblock_key*& made = cleared(key, "key");
    return make_handle(Key::generate(text_of(path, "path")), made);
  });
}

farblock_status farblock_key_from_secret(const void* secret, size_t size_bytes,
                                         farblock_key** key) {
  return guard(__func__, [&] {
    farblock_key*& made = cleared(key, "key");
    if (size_bytes != kKeyBytes) refuse("size_bytes", "must be FARBLOCK_KEY_BYTES");
    const auto bytes = bytes_of(secret, size_bytes, "secret");
    made = new farblock_key{Key::from_secret(bytes.first<kKeyBytes>())};
  });
}

void farblock_key_free(farblock_key* key) { delete key; }

farblock_status farblock_key_ring_create(farblock_key_ring** ring) {
  return guard(__func__, [&] {
    farblock_key_ring*& made = cleared(ring, "ring");
    made = new farblock_key_ring;
  });
}

farblock_status farblock_key_ring_replace(farblock_key_ring* ring, const farblock_named_key* keys,
                                          size_t count) {
  return guard(__func__, [&] {
    std::vector<NamedKey> named;
    for (const farblock_named_key& each : list_of(keys, count, "keys")) {
      named.push_back({text_of(each.name, "keys[].name"), need(each.key, "keys[].key").key});
    }
    return need(ring, "ring").ring.replace(named);
  });
}

farblock_status farblock_key_ring_get_name(const farblock_key_ring* ring, const farblock_key* key,
                                           char* name, size_t capacity_bytes) {
  return guard(__func__, [&] {
    if (capacity_bytes == 0) refuse("capacity_bytes", "is zero");
    cleared(name, "name");
    const auto found = need(ring, "ring").ring.name_of(need(key, "key").key);
    if (!found) refuse("key", "is not in the ring", Errc::kNotFound);
    // A part of a name could be mistaken for another name.
    if (found->size() >= capacity_bytes) refuse("name", "is too short", Errc::kTruncated);
    std::memcpy(name, found->c_str(), found->size() + 1);
  });
}

void farblock_key_ring_free(farblock_key_ring* ring) { delete ring; }

}  // extern "C"
}  // namespace farblock::capi
