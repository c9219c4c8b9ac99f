farblock_test(export USES farblock_export)
set_target_properties(export_test PROPERTIES UNITY_BUILD ON)
