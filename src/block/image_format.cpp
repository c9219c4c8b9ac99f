#include "block/image_format.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>

#include "os/error.h"
#include "os/text/lists.h"
#include "os/text/shell.h"

namespace farblock::block {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

struct Signature {
  const char* format;
  std::string_view bytes;
  std::size_t offset_bytes = 0;
};

// The first match counts.
constexpr auto kHeaders = std::to_array<Signature>({
    {"qcow", "QFI\xfb\0\0\0\1"sv},
    {"qcow2", "QFI\xfb"},
    {"qed", "QED\0"sv},
    {"vdi", "\x7f\x10\xda\xbe", 64},
    {"vhdx", "vhdxfile"},
    {"vpc", "conectix"},
    {"vmdk", "KDMV"},
    {"vmdk", "COWD"},
    {"vmdk", "# Disk DescriptorFile"},
    {"parallels", "WithoutFreeSpace"},
    {"parallels", "WithouFreSpacExt"},
    {"bochs", "Bochs Virtual HD Image"},
    {"cloop", "#!/bin/sh\n#V2.0 Format\n"},
    {"luks", "LUKS\xba\xbe\0\1"sv},
    {"gzip", "\x1f\x8b\x08"},
    {"compress", "\x1f\x9d\x90"},
    {"bzip2", "1AY&SY", 4},  // The first block's signature, after "BZh" and the level.
    {"xz", "\xfd\x37zXZ\0"sv},
    {"lzma", "\x5d\0\0"sv},
    {"zstd", "\x28\xb5\x2f\xfd"},
    {"zstd", "\x50\x2a\x4d\x18"},  // The skippable frame with which pzstd starts.
    {"lz4", "\x04\x22\x4d\x18"},
    {"lz4", "\x02\x21\x4c\x18"},
    {"lzip", "LZIP\1"},
    {"lzop", "\x89LZO\0\r\n\x1a\n"sv},
    {"zip", "PK\3\4"},
    {"7z", "7z\xbc\xaf\x27\x1c"},
});

// In the last 512 bytes. A VHD of fixed size and a DMG have no header.
constexpr auto kFooters = std::to_array<Signature>({
    {"vpc", "conectix"},
    {"vpc", "conectix", 1},  // Early versions of Virtual PC wrote 511 bytes.
    {"dmg", "koly\0\0\0\4"sv},
});

/// Each command takes a path and writes to standard output.
constexpr auto kDecompressors = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"gzip", "gzip -dc"},
    {"compress", "gzip -dc"},
    {"bzip2", "bzip2 -dc"},
    {"xz", "xz -dc"},
    {"lzma", "xz -dc"},
    {"zstd", "zstd -dcf"},  // Without -f it passes over a symbolic link or a device.
    {"lz4", "lz4 -dc"},
    {"lzip", "lzip -dc"},
    {"lzop", "lzop -dc"},
    {"zip", "unzip -p"},
    {"7z", "7zr e -so"},
});

const char* first_match(std::span<const Signature> signatures, std::string_view text) {
  for (const auto& [format, bytes, offset_bytes] : signatures) {
    if (text.substr(std::min(offset_bytes, text.size())).starts_with(bytes)) return format;
  }
  return nullptr;
}

/// A VMDK's descriptor is text that starts with its version, after any comments and blank lines.
bool is_vmdk_descriptor(std::string_view text) {
  for (std::size_t end = 0; (end = text.find('\n')) != std::string_view::npos;) {
    std::string_view line = text.substr(0, end);
    text.remove_prefix(end + 1);
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (line.starts_with('#') || line.find_first_not_of(' ') == std::string_view::npos) continue;
    return line == "version=1" || line == "version=2" || line == "version=3";
  }
  return false;
}

Result<std::string> read_signature(int fd, std::uint64_t offset_bytes) {
  std::string bytes(kImageSignatureBytes, '\0');
  const ssize_t got =
      TEMP_FAILURE_RETRY(pread(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset_bytes)));
  if (got < 0) return fail_errno("cannot read it");
  bytes.resize(got);
  return bytes;
}

std::string unused_raw_name(const fs::path& source) {
  std::string name = "disk.raw";
  std::error_code ignored;
  const auto taken = [&](const fs::path& path) { return exists(symlink_status(path, ignored)); };
  for (int number = 2; taken(name) || taken(source.parent_path() / name); ++number) {
    name = fmt::format("disk-{}.raw", number);
  }
  return name;
}

}  // namespace

const char* image_format(std::string_view start, std::string_view end) {
  // Footers come first: a DMG starts with its first block, which may be a compressor's stream.
  if (end.size() >= kImageSignatureBytes) {
    const char* format = first_match(kFooters, end.substr(end.size() - kImageSignatureBytes));
    if (format != nullptr) return format;
  }
  start = start.substr(0, kImageSignatureBytes);
  if (const char* format = first_match(kHeaders, start)) return format;
  return is_vmdk_descriptor(start) ? "vmdk" : nullptr;
}

Result<const char*> read_image_format(int fd, std::size_t size_bytes) {
  const auto start = read_signature(fd, 0);
  FARBLOCK_TRY(start);
  const auto end = read_signature(fd, size_bytes - std::min(size_bytes, kImageSignatureBytes));
  FARBLOCK_TRY(end);
  return image_format(*start, *end);
}

std::string convert_command(std::string_view format, const std::string& path) {
  // Otherwise a leading dash would make it a flag, and a colon one of QEMU's protocols.
  const bool ambiguous = path.starts_with('-') || path.find(':') < path.find('/');
  const std::string source = ambiguous ? "./" + path : path;
  const std::string raw = unused_raw_name(path);
  for (const auto& [name, command] : kDecompressors) {
    if (name == format) return fmt::format("{} {} >{}", command, os::shell_word(source), raw);
  }
  if (format != "luks") {
    return fmt::format("qemu-img convert -f {} -O raw {} {}", format, os::shell_word(source), raw);
  }
  const std::string options = "driver=luks,key-secret=key,file.filename=" + escape_commas(source);
  return fmt::format(
      "qemu-img convert --object secret,id=key,file=PASSPHRASE_FILE -O raw --image-opts {} {}",
      os::shell_word(options), raw);
}

}  // namespace farblock::block
