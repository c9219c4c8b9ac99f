farblock_test(nvme_auth USES farblock_target OpenSSL::SSL OpenSSL::Crypto)
