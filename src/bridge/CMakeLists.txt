farblock_layer(bridge USES initiator virtio)
