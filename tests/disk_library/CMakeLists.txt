# Run by tests/e2e/test_disk_library.py.
add_executable(disk_user disk_user.cpp)
target_link_libraries(disk_user PRIVATE farblock::farblock)
