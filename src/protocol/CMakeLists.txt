farblock_layer(protocol USES block)
