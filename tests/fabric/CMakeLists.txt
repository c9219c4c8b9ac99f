add_library(fabric_fixture STATIC fixture.cpp)
target_link_libraries(fabric_fixture PUBLIC farblock_fabric test_support)
target_precompile_headers(fabric_fixture REUSE_FROM test_support)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(fixture|key_test|socket_set_test|tls_stream_test)\\.cpp$")
farblock_test(conformance USES fabric_fixture SOURCES ${sources} LABELS threads)
# Apart, because they are the same on every provider.
farblock_test(key USES fabric_fixture SOURCES key_test.cpp socket_set_test.cpp tls_stream_test.cpp)

# Again with keys, which on tcp puts every frame through TLS.
add_test(NAME conformance_keyed COMMAND conformance_test --gtest_brief=1)
set_tests_properties(conformance_keyed PROPERTIES TIMEOUT 600 LABELS slow ENVIRONMENT
  "FARBLOCK_TEST_KEY=1;FARBLOCK_TEST_LISTEN=shm,tcp://127.0.0.1:0;FARBLOCK_TEST_SCALE=0.1")
