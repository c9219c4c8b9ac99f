farblock_test(nvme_tcp USES farblock_target PkgConfig::ISAL)
