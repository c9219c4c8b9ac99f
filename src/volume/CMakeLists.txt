pkg_check_modules(uring REQUIRED IMPORTED_TARGET liburing)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
farblock_layer(volume USES os LIBRARIES PkgConfig::uring PkgConfig::xxhash)
add_subdirectory(rbd)
