pkg_check_modules(NBDKIT QUIET IMPORTED_TARGET nbdkit>=1.30)
if(NOT NBDKIT_FOUND)
  message(STATUS "No nbdkit plugin in this build: install nbdkit-plugin-dev")
  return()
endif()

pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash>=0.8)
add_library(nbdkit-farblock-plugin MODULE
  byte_disk.cpp client_check.cpp consistent_reader.cpp extent_cache.cpp plugin.cpp shared_queue.cpp)
# Like the other plug-ins it has its own copy of the os layer, for waiting and for parameters.
target_link_libraries(nbdkit-farblock-plugin PRIVATE
  farblock::farblock farblock_os PkgConfig::NBDKIT PkgConfig::xxhash)
target_link_options(nbdkit-farblock-plugin PRIVATE LINKER:--exclude-libs,ALL)

# With nbdkit's own prefix, this is the folder in which it finds a plugin by its short name.
pkg_get_variable(folder nbdkit plugindir)
cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${NBDKIT_PREFIX})
file(RELATIVE_PATH to_library ${CMAKE_INSTALL_PREFIX}/${folder} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(nbdkit-farblock-plugin PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden
  INSTALL_RPATH "$ORIGIN/${to_library}")
install(TARGETS nbdkit-farblock-plugin LIBRARY DESTINATION ${folder})
