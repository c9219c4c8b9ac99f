// The signatures of qcow2, VMDK and VHDX.
#include "os/disk_image.h"

#include <fmt/core.h>

namespace farblock::os {
namespace {

std::string shell_word(const std::string& word) {
  if (word.find_first_of(" \t\n'\"\\$`&|;<>()*?[]{}#~!") == std::string::npos) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

}  // namespace

const char* image_format(std::string_view start) {
  if (start.starts_with("QFI\xfb")) return "qcow2";
  if (start.starts_with("KDMV") || start.starts_with("# Disk DescriptorFile")) return "vmdk";
  return start.starts_with("vhdxfile") ? "vhdx" : nullptr;
}

std::string how_to_convert(std::string_view format, const std::string& path) {
  return fmt::format(
      "but a volume holds a raw disk; convert it with: qemu-img convert -f {} -O raw {} disk.raw",
      format, shell_word(path));
}

}  // namespace farblock::os
