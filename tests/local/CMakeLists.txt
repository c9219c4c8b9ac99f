farblock_test(local USES farblock_bridge SOURCES local_test.cpp ../block/rig.cpp LABELS threads)
