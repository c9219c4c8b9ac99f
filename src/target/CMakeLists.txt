farblock_layer(target USES fabric protocol volume)
