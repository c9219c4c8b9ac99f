find_package(OpenSSL 3.0 REQUIRED GLOBAL)

farblock_layer(net USES os LIBRARIES OpenSSL::SSL OpenSSL::Crypto PLUGINS rdma)
