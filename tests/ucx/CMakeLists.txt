if(NOT TARGET farblock-ucx)
  # Reported as skipped; in CI, as failed.
  add_test(NAME ucx COMMAND sh -c "echo 'UCX was not found'; [ -z \"$CI\" ] && exit 77")
  set_tests_properties(ucx PROPERTIES SKIP_RETURN_CODE 77)
  return()
endif()

farblock_test(ucx USES farblock_ucx_objects)
