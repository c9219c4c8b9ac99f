# These files need rdma-core, so they are compiled only into the plug-in libfarblock-verbs.so.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(farblock_net_rdma INTERFACE)
target_sources(farblock_net_rdma INTERFACE ${sources})
