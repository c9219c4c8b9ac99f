pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
farblock_layer(tools USES initiator fabric LIBRARIES PkgConfig::xxhash)
