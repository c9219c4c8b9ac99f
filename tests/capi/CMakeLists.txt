# The cases that need a target are run by tests/e2e/test_c_api.py.
file(GLOB sources CONFIGURE_DEPENDS *.c *.cpp)
add_executable(capi_test ${sources})
target_link_libraries(capi_test PRIVATE farblock::farblock Threads::Threads)
target_compile_definitions(capi_test PRIVATE _GNU_SOURCE)
add_test(NAME capi COMMAND capi_test fabric)
set_tests_properties(capi PROPERTIES LABELS threads TIMEOUT 600)
add_dependencies(threaded_suites capi_test)
