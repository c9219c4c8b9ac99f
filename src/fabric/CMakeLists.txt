# farblock_provider_plugin(NAME library...)
#
# Makes libfarblock-NAME.so of the .cpp files in and below the current folder, so that farblock
# starts without those libraries. The plug-in has its own copy of the os layer, and needs nothing of
# `net` and the fabric but headers.
function(farblock_provider_plugin name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(farblock_${name}_objects OBJECT ${sources})
  target_include_directories(farblock_${name}_objects PUBLIC ${PROJECT_BINARY_DIR}/layers/fabric
                             ${PROJECT_BINARY_DIR}/layers/net)
  target_link_libraries(farblock_${name}_objects PUBLIC farblock_os ${ARGN})
  add_library(farblock-${name} MODULE)
  target_link_libraries(farblock-${name} PRIVATE farblock_${name}_objects)
  target_link_options(farblock-${name} PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic)
  install(TARGETS farblock-${name} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/farblock)
endfunction()

farblock_layer(fabric USES net LIBRARIES OpenSSL::SSL OpenSSL::Crypto
               PLUGINS providers/verbs providers/ucx)

# Only its header is used. Looking for it here, and not with __has_include, makes a build folder
# notice when it is installed later.
pkg_check_modules(PMEM2 QUIET libpmem2>=1.10)
if(PMEM2_FOUND)
  target_compile_definitions(farblock_fabric PRIVATE FARBLOCK_HAS_LIBPMEM2)
  target_include_directories(farblock_fabric PRIVATE ${PMEM2_INCLUDE_DIRS})
else()
  message(STATUS "Persistent memory is synced by msync(); libpmem2-dev makes that faster")
endif()
