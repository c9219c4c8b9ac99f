// Which devices may do direct I/O on a client's memory, in a model of sysfs.
#include "volume/file/shared_buffers.h"

#include "rig.h"

namespace farblock::volume {
namespace {

TEST(SharedBuffers, are_tolerated_only_by_plain_disks_and_their_logical_volumes) {
  const test::Scratch sysfs;
  rig::shell("cd " + sysfs.path() + R"( && set -e
    device() {
      name=$1
      mkdir -p $name/queue $name/slaves $name/dm
      echo $2 >$name/queue/stable_writes
      echo $3 >$name/dm/uuid
      shift 3
      for lower; do ln -s ../../$lower $name/slaves; done
    }
    device disk 0 -
    device other 0 -
    device checksums 1 -
    mkdir disk/part checksums/part
    touch disk/part/partition checksums/part/partition
    device logical 0 LVM-a disk/part
    device mirror 0 - disk other
    device logical_mirror 0 LVM-b disk other
    device logical_on_mirror 0 LVM-c mirror
    device encrypted 0 CRYPT-a disk)");

  for (const char* name : {"disk", "disk/part", "logical"}) {
    EXPECT_TRUE(device_tolerates_shared_buffers(sysfs.path(name))) << name;
  }
  for (const char* name : {"checksums", "checksums/part", "mirror", "logical_mirror",
                           "logical_on_mirror", "encrypted", "unknown"}) {
    EXPECT_FALSE(device_tolerates_shared_buffers(sysfs.path(name))) << name;
  }
}

}  // namespace
}  // namespace farblock::volume
