farblock_layer(bridge USES initiator local virtio)
