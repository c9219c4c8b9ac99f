farblock_layer(block USES os)
