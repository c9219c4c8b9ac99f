# Each NAME.cpp becomes examples/fabric/NAME in the build folder.
add_custom_target(fabric_examples)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(fabric_${name} ${source})
  target_link_libraries(fabric_${name} PRIVATE farblock::fabric)
  # They build several times faster unoptimised, and the library does their work.
  target_compile_options(fabric_${name} PRIVATE -O0)
  set_target_properties(fabric_${name} PROPERTIES OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_dependencies(fabric_examples fabric_${name})
endforeach()
