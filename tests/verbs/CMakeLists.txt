if(NOT TARGET farblock-verbs)
  # Reported as skipped; in CI, as failed.
  add_test(NAME verbs COMMAND sh -c "echo 'rdma-core was not found'; [ -z \"$CI\" ] && exit 77")
  set_tests_properties(verbs PROPERTIES SKIP_RETURN_CODE 77)
  return()
endif()

farblock_test(verbs SOURCES decisions_test.cpp USES farblock_verbs_objects)

# Needs an RDMA device, so tests/e2e/test_rdma.py runs it in a guest.
farblock_test(verbs_device SOURCES device_test.cpp USES fabric_fixture)
add_dependencies(verbs_device_test farblock-verbs)
set_tests_properties(verbs_device PROPERTIES DISABLED ON)

add_library(verbs_card_shim MODULE card_shim.cpp)
target_link_libraries(verbs_card_shim PRIVATE PkgConfig::VERBS ${CMAKE_DL_LIBS})

add_library(verbs_raw_host MODULE raw_host.cpp)
target_link_libraries(verbs_raw_host PRIVATE PkgConfig::VERBS)
