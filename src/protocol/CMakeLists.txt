farblock_layer(protocol USES os)
