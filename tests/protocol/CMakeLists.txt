farblock_test(protocol USES farblock_protocol)
