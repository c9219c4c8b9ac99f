# Only the program speaks NVMe, so the library does not need these packages.
if(NOT FARBLOCK_PROGRAM)
  return()
endif()

# Of libnvme only the header with the specification's constants and structures is used. Its
# pkg-config file would ask for json-c too, which Debian's libnvme-dev does not bring.
find_path(NVME_INCLUDE_DIR nvme/types.h)
if(NOT NVME_INCLUDE_DIR)
  message(FATAL_ERROR "farblock needs <nvme/types.h> of libnvme 1.3 or later: install libnvme-dev")
endif()
pkg_check_modules(ISAL REQUIRED IMPORTED_TARGET GLOBAL libisal)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(farblock_nvme STATIC ${sources})
target_include_directories(farblock_nvme SYSTEM PUBLIC ${NVME_INCLUDE_DIR})
target_link_libraries(farblock_nvme PUBLIC farblock_protocol PkgConfig::ISAL)
