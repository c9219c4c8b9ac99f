# It includes only the public headers.
farblock_layer(capi USES initiator)
# Its conversions load members that have just been stored one by one. A vector load of two such
# members would have to wait until both stores have reached the cache.
target_compile_options(farblock_capi PRIVATE -fno-tree-vectorize -fno-tree-slp-vectorize)
