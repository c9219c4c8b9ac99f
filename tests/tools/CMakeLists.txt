farblock_test(tools USES farblock_tools)
