farblock_layer(virtio USES os)
