farblock_test(os USES farblock_os LABELS threads)
