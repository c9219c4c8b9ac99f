pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash>=0.8)
farblock_layer(tools USES initiator fabric nvme LIBRARIES PkgConfig::xxhash)
