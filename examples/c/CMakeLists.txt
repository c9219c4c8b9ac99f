# Each NAME.c becomes examples/c/NAME in the build folder.
foreach(name disk fabric)
  add_executable(c_${name} ${name}.c)
  target_link_libraries(c_${name} PRIVATE farblock::farblock)
  set_target_properties(c_${name} PROPERTIES OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()
