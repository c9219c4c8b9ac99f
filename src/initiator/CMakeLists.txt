farblock_layer(initiator USES fabric protocol virtio)
