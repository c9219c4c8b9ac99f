farblock_test(block USES farblock_target farblock_bridge LABELS threads)
add_dependencies(block_test disk_blocking disk_epoll)
target_compile_definitions(block_test PRIVATE
  BLOCKING_EXAMPLE="$<TARGET_FILE:disk_blocking>" EPOLL_EXAMPLE="$<TARGET_FILE:disk_epoll>")

if(TARGET farblock-ucx)
  add_dependencies(block_test farblock-ucx)
  add_test(NAME block_on_ucx COMMAND block_test --gtest_brief=1 --gtest_filter=*/ucx*)
  set_tests_properties(block_on_ucx PROPERTIES LABELS slow TIMEOUT 600
    ENVIRONMENT "UCX_NET_DEVICES=lo;FARBLOCK_TEST_LISTEN=ucx://127.0.0.1:0")
endif()
