farblock_test(service USES farblock_service)
