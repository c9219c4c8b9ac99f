farblock_layer(export USES block volume)
