farblock_layer(target USES export fabric protocol)
