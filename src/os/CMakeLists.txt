farblock_layer(os LIBRARIES ${CMAKE_DL_LIBS})
target_include_directories(farblock_os PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(farblock_os PUBLIC tl::expected fmt::fmt Threads::Threads)
set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS FARBLOCK_VERSION="${PROJECT_VERSION}")
set_source_files_properties(process/plugin.cpp PROPERTIES COMPILE_DEFINITIONS
  FARBLOCK_LIBDIR="${CMAKE_INSTALL_LIBDIR}")
