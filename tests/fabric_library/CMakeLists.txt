find_package(rapidcheck REQUIRED)

farblock_test(fabric_library USES fabric_fixture rapidcheck LABELS threads)
if(TARGET farblock-ucx)
  add_dependencies(fabric_library_test farblock-ucx)
  add_test(NAME fabric_library_ucx COMMAND fabric_library_test --gtest_brief=1)
  set_tests_properties(fabric_library_ucx PROPERTIES LABELS slow TIMEOUT 600 ENVIRONMENT
    "UCX_NET_DEVICES=lo;FARBLOCK_TEST_LISTEN=ucx://127.0.0.1:0;FARBLOCK_TEST_SCALE=0.3")
endif()
