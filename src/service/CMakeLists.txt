find_package(spdlog REQUIRED)
farblock_layer(service USES target bridge LIBRARIES spdlog::spdlog)
