file(GLOB sources CONFIGURE_DEPENDS *.cpp)
farblock_test(snapshot USES farblock_export SOURCES ${sources} ../volume/rig.cpp LABELS threads)
set_target_properties(snapshot_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
