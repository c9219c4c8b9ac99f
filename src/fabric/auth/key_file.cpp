// Reading and writing key files.
#include <fcntl.h>
#include <linux/posix_acl.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>

#include "fabric/auth/secret.h"
#include "os/error.h"
#include "os/fd.h"
#include "os/file.h"

namespace farblock {
namespace {

struct KeyText {
  KeyText() = default;
  KeyText(const KeyText&) = delete;
  KeyText& operator=(const KeyText&) = delete;
  ~KeyText() { OPENSSL_cleanse(letters.data(), letters.size()); }

  std::array<char, 1024> letters{};
  std::size_t size = 0;
};

// systemd grants a credential through an ACL, whose mask shows in the mode as the group's rights.
// Returns whether the file has an ACL that admits only its owner and this user.
bool listed_for_us_alone(int fd) {
  struct Entry {
    Le16 tag;
    Le16 rights;
    Le32 id;
  };
  std::array<std::byte, 256> buffer{};
  const ssize_t got = fgetxattr(fd, "system.posix_acl_access", buffer.data(), buffer.size());
  if (got <= 0) return false;
  Bytes list(buffer.data(), static_cast<std::size_t>(got));
  if (!take<Le32>(list)) return false;  // Its version.
  while (const auto entry = take<Entry>(list)) {
    const bool ours = entry->tag == ACL_USER_OBJ || entry->tag == ACL_MASK ||
                      (entry->tag == ACL_USER && entry->id == geteuid());
    if (!ours && entry->rights != 0) return false;
  }
  return true;
}

Result<> read_private_file(const std::string& path, KeyText& text) {
  const std::string shown = printable(path);
  // A named pipe with no writer must not hang the open, and one with a writer is waited for.
  const os::Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
  if (!file && errno == ENOENT) {
    // A key that was pasted as the path must not be repeated in a message.
    if (path.size() == 2 * kKeyBytes && detail::leading_key_digits(path) == path.size()) {
      return fail(Errc::kNotFound, "give the path of a key file, not the key itself");
    }
    return fail(Errc::kNotFound,
                "there is no key file {}; check the path, or make one with `farblock keygen`",
                shown);
  }
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0 || fcntl(file.get(), F_SETFL, 0) != 0) {
    return fail_errno("cannot open key file {}", shown);
  }
  if (!S_ISREG(status.st_mode) && !S_ISFIFO(status.st_mode)) {
    return fail(Errc::kInvalidArgument, "{} is not a file; name one that `farblock keygen` wrote",
                shown);
  }
  const mode_t open_to = status.st_mode & (S_IRGRP | S_IWGRP | S_IROTH | S_IWOTH);
  if (open_to != 0 && !listed_for_us_alone(file.get())) {
    return fail(Errc::kAccessDenied, "others can {} key file {} (mode {:04o}); run `chmod 600 {}`",
                (open_to & (S_IRGRP | S_IROTH)) != 0 ? "read" : "write", shown,
                status.st_mode & ALLPERMS, shown);
  }
  const ssize_t got = os::read_up_to(file.get(), text.letters.data(), text.letters.size());
  if (got < 0) return fail_errno("cannot read key file {}", shown);
  text.size = got;
  return {};
}

bool parse_secret(KeyText& text, detail::Secret& secret) {
  if (text.size == text.letters.size()) return false;
  std::string_view digits(text.letters.data(), text.size);
  if (digits.starts_with("\xff\xfe") || digits.starts_with("\xfe\xff")) {
    // UTF-16, as Windows PowerShell saves text.
    const auto end = std::remove(text.letters.begin(), text.letters.begin() + text.size, '\0');
    digits = std::string_view(text.letters.begin() + 2, end);
  } else if (digits.starts_with("\xef\xbb\xbf")) {
    digits.remove_prefix(3);
  }
  constexpr std::string_view kSpace = " \t\r\n";
  digits.remove_prefix(std::min(digits.find_first_not_of(kSpace), digits.size()));
  digits = digits.substr(0, digits.find_last_not_of(kSpace) + 1);
  if (digits.size() != 2 * kKeyBytes) return false;
  for (std::size_t i = 0; i < kKeyBytes; ++i) {
    const int high = OPENSSL_hexchar2int(static_cast<unsigned char>(digits[2 * i]));
    const int low = OPENSSL_hexchar2int(static_cast<unsigned char>(digits[2 * i + 1]));
    if (high < 0 || low < 0) return false;
    secret.bytes[i] = static_cast<std::byte>(high * 16 + low);
  }
  return true;
}

}  // namespace

Result<Key> Key::load(const std::string& path) {
  KeyText text;
  FARBLOCK_TRY(read_private_file(path, text));
  detail::Secret secret;
  if (!parse_secret(text, secret)) {
    return fail(Errc::kInvalidArgument,
                "{} holds no key, which is {} hexadecimal digits; make one with `farblock keygen`",
                printable(path), 2 * kKeyBytes);
  }
  return from_secret(secret.bytes);
}

Result<Key> Key::generate(const std::string& path) {
  detail::Secret secret;
  if (RAND_priv_bytes(reinterpret_cast<unsigned char*>(secret.bytes.data()), kKeyBytes) != 1) {
    return fail(Errc::kIo, "OpenSSL has no random numbers for a key; check its configuration");
  }
  KeyText text;
  for (const std::byte byte : secret.bytes) {
    fmt::format_to(&text.letters[text.size], "{:02x}", std::to_integer<unsigned>(byte));
    text.size += 2;
  }
  text.letters[text.size++] = '\n';

  constexpr mode_t kOwnerOnly = S_IRUSR | S_IWUSR;
  const os::Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kOwnerOnly));
  if (!file && errno == EEXIST) {
    return fail(Errc::kBusy, "{} exists, and is never overwritten; choose another path",
                printable(path));
  }
  if (!file) return fail_errno("cannot create key file {}", printable(path));
  errno = ENOSPC;  // The cause of a short write, which sets none.
  if (fchmod(file.get(), kOwnerOnly) != 0 ||
      write(file.get(), text.letters.data(), text.size) != static_cast<ssize_t>(text.size) ||
      fsync(file.get()) != 0) {
    const Error cause = errno_error(errno);
    unlink(path.c_str());
    return fail(cause, "cannot write key file {}", printable(path));
  }
  return from_secret(secret.bytes);
}

}  // namespace farblock
