# It includes only the public headers.
farblock_layer(capi USES initiator)
