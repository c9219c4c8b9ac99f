# The Python package. The build puts all of it into python/farblock in the build folder.

# The system's Python is the default, because it is the one that finds what is installed.
if(NOT Python_EXECUTABLE AND NOT Python_ROOT_DIR AND NOT DEFINED ENV{VIRTUAL_ENV}
   AND EXISTS /usr/bin/python3)
  set(Python_EXECUTABLE /usr/bin/python3)
endif()
find_package(Python 3.9 QUIET COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  find_package(pybind11 2.10 CONFIG QUIET)
endif()
if(NOT pybind11_FOUND)
  message(STATUS "Leaving out the Python package, which needs the headers of Python 3.9 and "
                 "pybind11 2.10, or later: python3-dev and pybind11-dev")
  return()
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/farblock)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp)
Python_add_library(farblock_python MODULE WITH_SOABI ${sources})
target_include_directories(farblock_python PRIVATE native)
target_link_libraries(farblock_python PRIVATE farblock_library pybind11::headers Threads::Threads)
set_target_properties(farblock_python PROPERTIES OUTPUT_NAME _native
  BUILD_RPATH_USE_ORIGIN ON
  LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

file(GLOB_RECURSE scripts RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/farblock CONFIGURE_DEPENDS
  farblock/*.py farblock/*.pyi farblock/py.typed)
foreach(script ${scripts})
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/farblock/${script})
  add_custom_command(OUTPUT ${package}/${script} DEPENDS ${source}
    COMMAND ${CMAKE_COMMAND} -E copy ${source} ${package}/${script} COMMENT "Copying ${script}")
  list(APPEND copies ${package}/${script})
endforeach()
add_custom_target(farblock_python_scripts DEPENDS ${copies})
add_dependencies(farblock_python farblock_python_scripts)

include(${PROJECT_SOURCE_DIR}/cmake/install_python.cmake)
