farblock_test(nvme USES farblock_target)
