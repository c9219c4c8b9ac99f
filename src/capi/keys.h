// What is behind the handles of keys.
#pragma once

#include "farblock/farblock.h"
#include "farblock/key.h"

struct farblock_key {
  farblock::Key key;
};

struct farblock_key_ring {
  farblock::KeyRing ring;
};
