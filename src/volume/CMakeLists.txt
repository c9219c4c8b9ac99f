pkg_check_modules(uring REQUIRED IMPORTED_TARGET liburing>=2.3)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash>=0.8)
farblock_layer(volume USES block LIBRARIES PkgConfig::uring PkgConfig::xxhash PLUGINS rbd/plugin)
