# Run by tests/e2e/test_golden_bytes.py.
add_executable(wire_layouts wire_layouts.cpp)
target_include_directories(wire_layouts PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(wire_layouts PRIVATE farblock_protocol farblock_fabric)
