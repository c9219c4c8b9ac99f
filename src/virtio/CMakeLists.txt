farblock_layer(virtio USES block)
