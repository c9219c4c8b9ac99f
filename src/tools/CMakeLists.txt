farblock_layer(tools USES initiator fabric)
