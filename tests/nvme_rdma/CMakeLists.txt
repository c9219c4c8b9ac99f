farblock_test(nvme_rdma USES farblock_target)
