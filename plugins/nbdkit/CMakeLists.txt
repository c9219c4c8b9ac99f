pkg_check_modules(NBDKIT QUIET IMPORTED_TARGET nbdkit>=1.30)
if(NOT NBDKIT_FOUND)
  message(STATUS "No nbdkit plugin in this build: install nbdkit-plugin-dev")
  return()
endif()

add_library(nbdkit-farblock-plugin MODULE byte_disk.cpp plugin.cpp shared_queue.cpp)
target_link_libraries(nbdkit-farblock-plugin PRIVATE farblock::farblock PkgConfig::NBDKIT)
set_target_properties(nbdkit-farblock-plugin PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden
  INSTALL_RPATH "$ORIGIN/../..")
# With nbdkit's own prefix, this is the folder in which it finds a plugin by its short name.
install(TARGETS nbdkit-farblock-plugin LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/nbdkit/plugins)
