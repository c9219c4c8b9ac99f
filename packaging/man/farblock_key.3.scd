farblock_key(3)

# NAME

farblock_key, farblock_key_load, farblock_key_generate,
farblock_key_from_secret, farblock_key_free, farblock_key_ring_create,
farblock_key_ring_replace, farblock_key_ring_get_name,
farblock_key_ring_free - pre-shared keys

# SYNOPSIS

```
#include <farblock/farblock.h>

farblock_status farblock_key_load(const char* path, farblock_key** key);
farblock_status farblock_key_generate(const char* path,
    farblock_key** key);
farblock_status farblock_key_from_secret(const void* secret,
    size_t size_bytes, farblock_key** key);
void farblock_key_free(farblock_key* key);
farblock_status farblock_key_ring_create(farblock_key_ring** ring);
farblock_status farblock_key_ring_replace(farblock_key_ring* ring,
    const farblock_named_key* keys, size_t count);
farblock_status farblock_key_ring_get_name(
    const farblock_key_ring* ring, const farblock_key* key, char* name,
    size_t capacity_bytes);
void farblock_key_ring_free(farblock_key_ring* ring);
```

# DESCRIPTION

A _key_ is a secret that a client and a server share. Both prove that they hold
it when they connect, and on tcp the connection is then encrypted. Any thread
may use a key or a ring. Whatever takes one keeps its own reference, so you may
free yours at once.

*farblock_key_load*() reads a file that *farblock keygen* has written.

*farblock_key_generate*() writes a new random key to a new file that only its
owner can read.

*farblock_key_from_secret*() is for programs that keep secrets elsewhere. It
takes *FARBLOCK_KEY_BYTES* bytes, which must be random, not a password.

*farblock_key_free*() ends a handle. The secret is wiped when its last user ends.

## Rings

A _ring_ holds the keys that a listener accepts. *farblock_key_ring_create*()
makes one that asks for no key, and *farblock_key_ring_free*() ends the handle.

*farblock_key_ring_replace*() sets the keys, at any time. From then on only their
holders can connect; if _count_ is zero, nobody can. Existing connections stay.
Each *farblock_named_key* has a _name_, which is never sent, and a _key_. Two
keys may have one name.

*farblock_key_ring_get_name*() copies the name that a key has in the ring now.

# ERRORS

*FARBLOCK_ACCESS_DENIED*
	Others can read or write the key's file.

*FARBLOCK_BUSY*
	The file to generate exists.

*FARBLOCK_INVALID_ARGUMENT*
	The file holds no key. Or a name is empty, one key has two names, or there
	are more than 1024; the ring is then as it was.

*FARBLOCK_NOT_FOUND*
	There is no such file, or the key is not in the ring.

*FARBLOCK_TRUNCATED*
	The name and its final zero do not fit.

# SEE ALSO

*farblock*(3), *farblock_disk*(3), *farblock_worker*(3),
_docs/security.md_
