# Only the program speaks NVMe, so the library does not need these packages.
if(NOT FARBLOCK_PROGRAM)
  return()
endif()

# Of libnvme only the header with the specification's constants and structures is used.
pkg_check_modules(NVME REQUIRED libnvme>=1.3)
pkg_check_modules(ISAL REQUIRED IMPORTED_TARGET GLOBAL libisal)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(farblock_nvme STATIC ${sources})
target_include_directories(farblock_nvme SYSTEM PUBLIC ${NVME_INCLUDE_DIRS})
target_link_libraries(farblock_nvme PUBLIC farblock_protocol PkgConfig::ISAL)
