# libfarblock, the shared library behind include/farblock/.

set(public_layers farblock_os farblock_block farblock_net farblock_fabric farblock_virtio
                  farblock_protocol farblock_initiator farblock_capi)

add_library(farblock_library SHARED)
add_library(farblock::farblock ALIAS farblock_library)
foreach(layer ${public_layers})
  target_sources(farblock_library PRIVATE $<TARGET_OBJECTS:${layer}>)
endforeach()
# Once installed, it gets tl::expected from farblock-config.cmake, so that C can do without.
target_link_libraries(farblock_library PUBLIC $<BUILD_INTERFACE:tl::expected> PRIVATE ${public_layers})
target_include_directories(farblock_library PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# A project that has enabled only C knows no C++ compiler, and could not check the feature.
target_compile_features(farblock_library PUBLIC $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
# SOVERSION stays, for the sake of C programs. When the layout of a public C++ type changes, rename
# the C++ symbols' version in exports.map, so that only the C++ programs have to be built again.
set_target_properties(farblock_library PROPERTIES OUTPUT_NAME farblock EXPORT_NAME farblock
  VERSION ${PROJECT_VERSION} SOVERSION 1)

set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(farblock_library PRIVATE LINKER:--version-script=${exports}
  LINKER:-Bsymbolic-functions)
set_target_properties(farblock_library PROPERTIES LINK_DEPENDS ${exports})

# The name for programs that use only the fabric. It is the same file.
add_library(farblock_fabric_api INTERFACE)
add_library(farblock::fabric ALIAS farblock_fabric_api)
target_link_libraries(farblock_fabric_api INTERFACE farblock_library)
set_target_properties(farblock_fabric_api PROPERTIES EXPORT_NAME fabric)
