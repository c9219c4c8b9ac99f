if(NOT TARGET farblock-ucx)
  # Reported as skipped; in CI, as failed.
  add_test(NAME ucx COMMAND sh -c "echo 'UCX was not found'; [ -z \"$CI\" ] && exit 77")
  set_tests_properties(ucx PROPERTIES SKIP_RETURN_CODE 77)
  return()
endif()

farblock_test(ucx USES farblock_ucx_objects)

# The conformance suite, with UCX on loopback TCP: by socket address, and by worker address.
add_test(NAME conformance_ucx COMMAND conformance_test --gtest_brief=1)
set_tests_properties(conformance_ucx PROPERTIES TIMEOUT 600
  ENVIRONMENT "UCX_NET_DEVICES=lo;FARBLOCK_TEST_LISTEN=ucx://127.0.0.1:0,ucx")
