farblock_test(volume USES farblock_volume LABELS threads)
