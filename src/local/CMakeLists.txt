farblock_layer(local USES initiator target)
