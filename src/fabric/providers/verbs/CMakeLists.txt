pkg_check_modules(VERBS QUIET IMPORTED_TARGET GLOBAL libibverbs>=1.11 librdmacm>=1.3)
if(VERBS_FOUND)
  farblock_provider_plugin(verbs PkgConfig::VERBS)
  target_link_libraries(farblock_verbs_objects PRIVATE farblock_net_rdma)
  # In one piece, so that the calls of the I/O path can be inlined.
  set_target_properties(farblock_verbs_objects PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
else()
  message(STATUS "No rdma:// or nvme+rdma:// in this build: install libibverbs-dev and librdmacm-dev")
endif()
