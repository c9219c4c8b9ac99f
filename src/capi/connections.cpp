#include "capi/connections.h"

#include "capi/keys.h"

namespace farblock::capi {

static_assert(FARBLOCK_MAX_PRIVATE_DATA_BYTES == fabric::kMaxPrivateDataBytes);
static_assert(FARBLOCK_MAX_HEADER_BYTES == fabric::kMaxHeaderBytes);
static_assert(FARBLOCK_OP_FETCH_ADD == static_cast<int>(fabric::Operation::kFetchAdd));

fabric::EndpointOptions to_endpoint_options(const farblock_endpoint_options* given,
                                            const char* name) {
  const farblock_endpoint_options from = read_options(given, name);
  check_flags(from.flags, FARBLOCK_ENDPOINT_END_ON_ANY_FAILURE, name);
  check_unused(from.reserved, name);
  fabric::EndpointOptions to{
      .private_data = bytes_of(from.private_data, from.private_data_bytes, "private_data"),
      .end_on_any_failure = has(from.flags, FARBLOCK_ENDPOINT_END_ON_ANY_FAILURE)};
  set_unless_zero(to.depth, from.depth);
  set_unless_zero(to.timeout, from.timeout_ms);
  set_unless_zero(to.keep_alive, from.keep_alive_ms);
  set_unless_zero(to.unexpected_bytes, from.unexpected_bytes);
  return to;
}

fabric::ConnectOptions to_connect_options(const farblock_connect_options* given) {
  const farblock_connect_options from = read_options(given, "options");
  fabric::ConnectOptions to{.endpoint = to_endpoint_options(from.endpoint, "endpoint"),
                            .source = or_empty(from.source),
                            .client_id = from.client_id};
  set_unless_zero(to.timeout, from.timeout_ms);
  if (from.key != nullptr) to.key = from.key->key;
  return to;
}

Errc to_refusal(farblock_status status) {
  const bool known = status > FARBLOCK_OK && status <= FARBLOCK_TRUNCATED;
  return known ? static_cast<Errc>(status) : Errc::kRefused;
}

}  // namespace farblock::capi
