// libpmem2, which is loaded only when a DAX file is met.
#include "fabric/memory/dax.h"

#ifdef FARBLOCK_HAS_LIBPMEM2

#include <dlfcn.h>
#include <fcntl.h>
#include <libpmem2.h>
#include <sys/stat.h>

#include "os/bytes.h"
#include "os/memory/mapping.h"

// Any version of libpmem2.so.1 has every function that is used here.
#define FARBLOCK_PMEM2(name) reinterpret_cast<decltype(&(name))>(dlsym(library(), #name))

namespace farblock::fabric::detail {
namespace {

void* library() {
  static void* const loaded = dlopen("libpmem2.so.1", RTLD_NOW | RTLD_LOCAL);
  return loaded;
}

bool is_dax(int fd) {
  struct statx status {};
  return statx(fd, "", AT_EMPTY_PATH, 0, &status) == 0 &&
         (status.stx_attributes & STATX_ATTR_DAX) != 0;
}

pmem2_map* map_pages(int fd, std::uint64_t offset_bytes, std::size_t size_bytes) {
  pmem2_source* source = nullptr;
  pmem2_config* config = nullptr;
  pmem2_map* map = nullptr;
  const bool mapped = FARBLOCK_PMEM2(pmem2_source_from_fd)(&source, fd) == 0 &&
                      FARBLOCK_PMEM2(pmem2_config_new)(&config) == 0 &&
                      FARBLOCK_PMEM2(pmem2_config_set_offset)(config, offset_bytes) == 0 &&
                      FARBLOCK_PMEM2(pmem2_config_set_length)(config, size_bytes) == 0 &&
                      FARBLOCK_PMEM2(pmem2_config_set_required_store_granularity)(
                          config, PMEM2_GRANULARITY_CACHE_LINE) == 0 &&
                      FARBLOCK_PMEM2(pmem2_map_new)(&map, config, source) == 0;
  FARBLOCK_PMEM2(pmem2_config_delete)(&config);
  FARBLOCK_PMEM2(pmem2_source_delete)(&source);
  return mapped ? map : nullptr;
}

void unmap(pmem2_map* map) { FARBLOCK_PMEM2(pmem2_map_delete)(&map); }

}  // namespace

std::unique_ptr<DaxMapping> DaxMapping::open(int fd, std::uint64_t offset_bytes,
                                             std::size_t size_bytes) {
  if (!is_dax(fd) || library() == nullptr) return nullptr;
  const std::size_t lead_bytes = offset_bytes % os::page_bytes();
  pmem2_map* map =
      map_pages(fd, offset_bytes - lead_bytes, round_up(lead_bytes + size_bytes, os::page_bytes()));
  if (map == nullptr) return nullptr;
  auto* const start = static_cast<std::byte*>(FARBLOCK_PMEM2(pmem2_map_get_address)(map));
  return std::make_unique<DaxMapping>(DaxMapping{
      {start + lead_bytes, size_bytes}, FARBLOCK_PMEM2(pmem2_get_persist_fn)(map), {map, unmap}});
}

}  // namespace farblock::fabric::detail

#else

std::unique_ptr<farblock::fabric::detail::DaxMapping> farblock::fabric::detail::DaxMapping::open(
    int /*fd*/, std::uint64_t /*offset_bytes*/, std::size_t /*size_bytes*/) {
  return nullptr;
}

#endif
