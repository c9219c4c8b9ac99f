# Installs the Python package: under the prefix, or as the content of a wheel.

# install_python_package(FOLDER [OPTION...])
function(install_python_package folder)
  install(TARGETS farblock_python LIBRARY DESTINATION ${folder} ${ARGN})
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/python/farblock/ DESTINATION ${folder} ${ARGN}
    FILES_MATCHING REGEX "(\\.pyi?|/py\\.typed)$" PATTERN __pycache__ EXCLUDE)
endfunction()

# The folder depends on the prefix, which `cmake --install --prefix` can still change. Debian's
# Python, for example, has one for /usr, another for /usr/local, and a third for ~/.local.
set(searched "import site; print(*site.getsitepackages(), sep=';', end='')")
execute_process(COMMAND ${Python_EXECUTABLE} -c "${searched}" OUTPUT_VARIABLE searched
  COMMAND_ERROR_IS_FATAL ANY)
install(CODE "set(python_searches [[${searched}]])
  set(python_folder lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages)")
install(CODE [[
  foreach(folder IN LISTS python_searches)
    if(folder MATCHES "^(.*)/(lib[^/]*/[^/]+/[^/]+)$"
       AND CMAKE_MATCH_1 STREQUAL CMAKE_INSTALL_PREFIX)
      set(python_folder ${CMAKE_MATCH_2})
      break()
    endif()
  endforeach()]])
install_python_package("\${python_folder}/farblock")

# Each of those folders lies equally deep in its prefix, so that one path leads to the library.
file(RELATIVE_PATH to_library ${CMAKE_INSTALL_PREFIX}/lib/python/packages/farblock
  ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(farblock_python PROPERTIES INSTALL_RPATH "$ORIGIN/.libs;$ORIGIN/${to_library}")

# A wheel has its own copy of the library and of the plug-ins. setup.py builds this target,
# and installs this component.
add_custom_target(farblock_wheel)
set(only_in_wheel COMPONENT wheel EXCLUDE_FROM_ALL)
install_python_package(farblock ${only_in_wheel})
add_dependencies(farblock_wheel farblock_python)
foreach(library farblock_library farblock-verbs farblock-ucx)
  if(TARGET ${library})
    install(TARGETS ${library} LIBRARY DESTINATION farblock/.libs ${only_in_wheel} NAMELINK_SKIP)
    add_dependencies(farblock_wheel ${library})
  endif()
endforeach()
