// `farblock doctor`.
#include "cli/commands.h"
#include "cli/output.h"
#include "tools/doctor/doctor.h"

namespace farblock::cli {
namespace {

using Reports = std::vector<tools::ProviderReport>;

struct DoctorFlags {
  std::vector<std::string> schemes;
  bool json = false;
};

void print_text(const Reports& reports) {
  for (const auto& [scheme, diagnosis] : reports) {
    print_out("{}: {}\n", scheme,
              diagnosis.problem ? "cannot work: " + diagnosis.problem->message : "works");
    for (const std::string& finding : diagnosis.findings) print_out("  {}\n", finding);
  }
}

void print_json(const Reports& reports) {
  Json transports = Json::object();
  for (const auto& [scheme, diagnosis] : reports) {
    const Json problem = diagnosis.problem ? Json(diagnosis.problem->message) : Json();
    transports.set(scheme, Json::object({{"works", !diagnosis.problem},
                                         {"problem", problem},
                                         {"findings", Json::array(diagnosis.findings)}}));
  }
  Json::object({{"transports", transports}}).print();
}

Result<> doctor(const DoctorFlags& flags) {
  const Result<Reports> reports = tools::examine_providers(flags.schemes);
  FARBLOCK_TRY(reports);
  (flags.json ? print_json : print_text)(*reports);
  if (flags.schemes.empty()) return {};
  for (const auto& [scheme, diagnosis] : *reports) {
    if (diagnosis.problem) return fail(Errc::kUnsupported, "{} cannot work here", scheme);
  }
  return {};
}

}  // namespace

void add_doctor(Command& program) {
  Command& command = program.subcommand("doctor", "Say which transports can work here, or why not");
  auto& flags = command.keep<DoctorFlags>();
  command.argument("TRANSPORT", flags.schemes,
                   "shm, tcp, rdma or ucx (all); exit with 1 if one that is named cannot work");
  command.toggle("json", flags.json, "Print JSON");
  command.footer = "A target's nvme+tcp and nvme+rdma work where tcp and rdma do.";
  command.action = [&flags] { return doctor(flags); };
}

}  // namespace farblock::cli
