// Text that users write: addresses, volumes and sizes. What is accepted prints as text that means
// the same, and what is refused gets one clean line. Nothing is opened or connected to.
#include "fabric/setup/address.h"
#include "fuzz/targets.h"
#include "initiator/address.h"
#include "os/text/units.h"
#include "volume/spec.h"

namespace farblock::fuzz {
namespace {

template <typename Parse, typename Print>
void round_trip(std::string_view goal, std::string_view text, Parse parse, Print print) {
  const auto value = parse(text);
  if (!value) return require_clean(value.error().message);
  reach(goal);
  const std::string printed = print(*value);
  require(print(must(parse(printed))) == printed, "printed text parses to the same value");
}

}  // namespace

void fuzz_addresses(Input& input) {
  const std::string_view text = text_of(input.rest());
  const auto as_text = [](const auto& address) { return address.to_string(); };
  round_trip("fabric address", text, fabric::Address::parse, as_text);
  round_trip("disk address", text, initiator::DiskAddress::parse, as_text);
  round_trip(
      "volume", text, [](std::string_view spec) { return volume::parse_spec(spec); },
      [](const volume::Spec& spec) { return volume::to_string(spec); });
  round_trip("size", text, parse_size, [](std::uint64_t size_bytes) {
    require_clean(format_size(size_bytes));
    return std::to_string(size_bytes);
  });
  require(initiator::is_disk_address(text) || !initiator::DiskAddress::parse(text),
          "an address is not taken for a file's name");
}

}  // namespace farblock::fuzz
