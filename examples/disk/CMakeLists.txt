# Each NAME.cpp becomes examples/disk/NAME in the build folder.
foreach(name blocking epoll)
  add_executable(disk_${name} ${name}.cpp)
  target_link_libraries(disk_${name} PRIVATE farblock::farblock)
  set_target_properties(disk_${name} PROPERTIES OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()
