// `farblock nvme-secrets`.
#include "cli/commands.h"
#include "cli/output.h"
#include "os/file.h"
#include "os/text/shell.h"
#include "protocol/nvme/names.h"
#include "service/config/keys.h"
#include "target/nvmf/auth/host_secrets.h"

namespace farblock::cli {
namespace {

struct NvmeSecretsFlags {
  std::optional<std::string> host_nqn;
  std::optional<std::string> host_file;
  std::optional<Key> key;
  bool json = false;
};

// No message quotes the text, which is a key if the user has mixed up two files.
Result<> check_nqn_for_secrets(std::string_view nqn) {
  FARBLOCK_TRY(nvme::check_host_nqn(nqn));
  if (nqn.starts_with("nqn.")) return {};
  return fail(Errc::kInvalidArgument, "an NQN starts with \"nqn.\"");
}

Result<std::string> read_host_nqn(const std::string& path) {
  const os::Fd file(path == "-" ? dup(STDIN_FILENO)
                                : open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY));
  std::string text(4096, '\0');
  const ssize_t got = file ? os::read_up_to(file.get(), text.data(), text.size()) : -1;
  if (got < 0) return fail_errno("cannot read {}", printable(path));
  text.resize(got);
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  constexpr std::string_view kSpace = " \t\r\n";
  text.erase(0, text.find_first_not_of(kSpace));
  text.erase(text.find_last_not_of(kSpace) + 1);
  if (const auto checked = check_nqn_for_secrets(text); !checked) {
    return fail(checked.error(), "{} is not a copy of a host's /etc/nvme/hostnqn", printable(path));
  }
  return text;
}

Result<std::string> host_nqn_of(const NvmeSecretsFlags& flags) {
  if (flags.host_file && !flags.host_nqn) return read_host_nqn(*flags.host_file);
  if (flags.host_file || !flags.host_nqn) {
    return fail(Errc::kInvalidArgument,
                "give either the host's NQN or --host-file; the host has it in /etc/nvme/hostnqn");
  }
  if (const auto checked = check_nqn_for_secrets(*flags.host_nqn); !checked) {
    return fail(checked.error().code,
                "{}; give what the host has in /etc/nvme/hostnqn, or that file with --host-file",
                checked.error().message);
  }
  return *flags.host_nqn;
}

Result<> print_nvme_secrets(const NvmeSecretsFlags& flags) {
  using target::nvmf::SecretUse;
  const auto nqn = host_nqn_of(flags);
  FARBLOCK_TRY(nqn);
  FARBLOCK_ASSERT(flags.key.has_value());
  const std::string host = host_secret_text(*flags.key, SecretUse::kHost, *nqn);
  const std::string controller = host_secret_text(*flags.key, SecretUse::kController, *nqn);
  const std::string tls = host_secret_text(*flags.key, SecretUse::kTls, *nqn);
  if (flags.json) {
    Json::object({{"host_nqn", *nqn},
                  {"tls_key", tls},
                  {"dhchap_secret", host},
                  {"dhchap_ctrl_secret", controller}})
        .print();
    return {};
  }
  // `nvme connect --tls-key` is shorter, but `nvme discover` ignores that flag, and a second path
  // would revoke the key of the first.
  print_out(
      "# On the host, run `modprobe nvme-tcp`, and then one of the following. Fill in\n"
      "# the target's IP address, and the volume's NQN from `farblock list`.\n"
      "\n"
      "# TLS encrypts the data. It needs CONFIG_NVME_TCP_TLS, and tlshd running with\n"
      "# keyrings=.nvme under [authenticate] in /etc/tlshd.conf.\n"
      "# For `nvme discover --tls`, insert the key for {4} too.\n"
      "nvme check-tls-key --insert --subsysnqn VOLUME_NQN --hostnqn {0} \\\n"
      "    --keydata {1}\n"
      "nvme connect -t tcp -a ADDRESS -s 4420 -n VOLUME_NQN -q {0} --tls\n"
      "\n"
      "# DH-HMAC-CHAP encrypts nothing. It needs CONFIG_NVME_HOST_AUTH, and also works with -t "
      "rdma.\n"
      "nvme connect -t tcp -a ADDRESS -s 4420 -n VOLUME_NQN -q {0} \\\n"
      "    --dhchap-secret {2} \\\n"
      "    --dhchap-ctrl-secret {3}\n",
      os::shell_word(*nqn), tls, host, controller, nvme::kDiscoveryNqn);
  return {};
}

}  // namespace

void add_nvme_secrets(Command& program) {
  Command& command = program.subcommand("nvme-secrets", "Print an NVMe host's secrets for a key");
  auto& flags = command.keep<NvmeSecretsFlags>();
  command.argument("HOST_NQN", flags.host_nqn, "The host's name, from its /etc/nvme/hostnqn");
  command.text("host-file", flags.host_file, "PATH",
               "Read that name from a file, or with - from standard input");
  command
      .typed("key-file", flags.key, "PATH", "One of the target's keys, which gives the rights",
             service::read_key)
      .required();
  command.toggle("json", flags.json, "Print JSON");
  command.footer =
      "The secrets work only for this host NQN, on every target that has the key.\n"
      "The host does not need the key file, and the target needs no change.";
  command.action = [&flags] { return print_nvme_secrets(flags); };
}

}  // namespace farblock::cli
