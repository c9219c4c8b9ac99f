farblock_layer(protocol USES block PLUGINS nvme)
