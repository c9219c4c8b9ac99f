find_package(nlohmann_json 3.11 REQUIRED)
farblock_layer(service USES target bridge LIBRARIES nlohmann_json::nlohmann_json)

find_package(tomlplusplus 3.3 REQUIRED)
pkg_check_modules(systemd REQUIRED IMPORTED_TARGET libsystemd)
target_link_libraries(farblock_service PRIVATE tomlplusplus::tomlplusplus PkgConfig::systemd)
