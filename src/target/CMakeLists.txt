farblock_layer(target USES export fabric nvme protocol LIBRARIES OpenSSL::SSL OpenSSL::Crypto)
