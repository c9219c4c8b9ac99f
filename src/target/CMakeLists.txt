# Of libnvme only the header with the specification's constants and structures is used.
pkg_check_modules(NVME REQUIRED libnvme>=1.3)
pkg_check_modules(ISAL REQUIRED IMPORTED_TARGET GLOBAL libisal)

farblock_layer(target USES export fabric protocol LIBRARIES PkgConfig::ISAL OpenSSL::SSL OpenSSL::Crypto)
target_include_directories(farblock_target SYSTEM PUBLIC ${NVME_INCLUDE_DIRS})
