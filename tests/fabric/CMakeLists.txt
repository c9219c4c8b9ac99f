add_library(fabric_fixture STATIC fixture.cpp)
target_link_libraries(fabric_fixture PUBLIC farblock_fabric test_support)
target_precompile_headers(fabric_fixture REUSE_FROM test_support)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/fixture\\.cpp$")
farblock_test(conformance USES fabric_fixture SOURCES ${sources} LABELS threads)
