# Installs the library, its headers, and what CMake and pkg-config find it by. The tree can move.
include(CMakePackageConfigHelpers)

install(TARGETS farblock_library farblock_fabric_api EXPORT farblock LIBRARY)
install(DIRECTORY include/farblock TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/farblock)
install(EXPORT farblock NAMESPACE farblock:: FILE farblock-targets.cmake
  DESTINATION ${package_folder})
write_basic_package_version_file(farblock-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/farblock-config.cmake ${PROJECT_BINARY_DIR}/farblock-config-version.cmake
  DESTINATION ${package_folder})

file(RELATIVE_PATH headers_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
  ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/farblock.pc.in farblock.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/farblock.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
