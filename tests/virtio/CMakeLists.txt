farblock_test(virtio USES farblock_initiator LABELS threads)
