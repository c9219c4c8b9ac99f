# Both halves use the shared library, as a user's program would.
add_executable(bench_c_api main.c in_c.c in_cpp.cpp)
target_link_libraries(bench_c_api PRIVATE farblock::farblock)
target_compile_definitions(bench_c_api PRIVATE _GNU_SOURCE)
add_dependencies(bench_programs bench_c_api)
