pkg_check_modules(uring REQUIRED IMPORTED_TARGET liburing>=2.3)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash>=0.8)
find_package(tomlplusplus 3.3 REQUIRED)
farblock_layer(volume USES block PLUGINS rbd/plugin
               LIBRARIES PkgConfig::uring PkgConfig::xxhash tomlplusplus::tomlplusplus)
