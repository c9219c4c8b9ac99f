find_package(CLI11 2.1 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
if(FARBLOCK_SANITIZE)
  # Padding would hide small overflows.
  list(FILTER sources EXCLUDE REGEX "/padded_new\\.cpp$")
endif()
add_executable(farblock ${sources})
target_include_directories(farblock PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(farblock PRIVATE CLI11::CLI11)
foreach(layer service bridge target tools)
  if(TARGET farblock_${layer})
    target_link_libraries(farblock PRIVATE farblock_${layer})
  endif()
endforeach()
# It holds a large header-only library and runs once.
set_source_files_properties(parser.cpp PROPERTIES COMPILE_OPTIONS -O0)
# Where GCC inlines operator delete, it takes the free() for a mismatch.
set_source_files_properties(padded_new.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
install(TARGETS farblock RUNTIME)
