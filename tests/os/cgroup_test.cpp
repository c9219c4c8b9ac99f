// Reading the limits of cgroups, from copies of what Linux shows in each kind of set-up.
#include "os/process/cgroup.h"

#include <fmt/format.h>

#include <fstream>

#include "os/text/units.h"
#include "os/thread/thread.h"
#include "support/testing.h"

namespace farblock::os {
namespace {

class Cgroups : public ::testing::Test {
 protected:
  void put(const std::string& name, const std::string& text) {
    const std::filesystem::path path = scratch_.path(name);
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path, std::ios::app) << text << '\n';
  }

  void mount(const std::string& root, const std::string& folder, const std::string& filesystem) {
    put("mountinfo", fmt::format("35 24 0:30 {} {} rw,nosuid shared:9 - {}", root,
                                 scratch_.path(folder), filesystem));
  }

  std::optional<double> cores() { return cgroup_cpu_quota(scratch_.path()); }
  std::optional<std::uint64_t> memory() { return cgroup_memory_limit_bytes(scratch_.path()); }

  test::Scratch scratch_;
};

TEST_F(Cgroups, the_tightest_limit_of_a_group_and_those_above_it_counts) {
  put("cgroup", "0::/system.slice/a:b.service");
  mount("/", "v2", "cgroup2 cgroup2 rw,nsdelegate");
  put("v2/system.slice/cpu.max", "150000 100000");
  put("v2/system.slice/memory.max", "4294967296");
  put("v2/system.slice/a:b.service/cpu.max", "100000 50000");
  put("v2/system.slice/a:b.service/memory.max", "1073741824");
  put("v2/system.slice/other.service/cpu.max", "1000 100000");
  EXPECT_EQ(cores(), 1.5);
  EXPECT_EQ(memory(), 1024 * kMiB);
}

TEST_F(Cgroups, version_1_is_read_where_it_has_the_controller) {
  put("cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/7f\n3:memory:/docker/7f\n0::/");
  mount("/", "unified", "cgroup2 cgroup2 rw");
  mount("/", "cpuset", "cgroup cgroup rw,cpuset");
  mount("/docker/7f", "the\\040cpu", "cgroup cgroup rw,cpu,cpuacct");
  mount("/docker/7f", "memory", "cgroup cgroup rw,memory");
  put("the cpu/cpu.cfs_quota_us", "50000");
  put("the cpu/cpu.cfs_period_us", "100000");
  put("memory/memory.limit_in_bytes", "268435456");
  EXPECT_EQ(cores(), 0.5);
  EXPECT_EQ(memory(), 256 * kMiB);
}

TEST_F(Cgroups, in_version_1_the_quota_of_a_group_above_counts_too) {
  put("cgroup", "4:cpu,cpuacct:/pods/one/app");
  mount("/", "cpu", "cgroup cgroup rw,cpu,cpuacct");
  put("cpu/pods/cpu.cfs_quota_us", "50000");
  put("cpu/pods/cpu.cfs_period_us", "20000");
  put("cpu/pods/one/app/cpu.cfs_quota_us", "-1");
  put("cpu/pods/one/app/cpu.cfs_period_us", "100000");
  EXPECT_EQ(cores(), 2.5);
}

TEST_F(Cgroups, a_quota_binds_if_it_is_below_the_cores_of_the_process_also_for_a_pinned_thread) {
  const std::vector<unsigned> cpus = usable_cpus();
  const auto binds = [&] {
    bool answer = false;
    std::jthread([&] {
      test::must(pin_this_thread(cpus.back()));
      answer = is_under_cpu_quota(scratch_.path());
    }).join();
    return answer;
  };
  put("cgroup", "0::/ours");
  mount("/", "v2", "cgroup2 cgroup2 rw");
  EXPECT_FALSE(binds());
  put("v2/cpu.max", fmt::format("{} 100000", cpus.size() * 100'000));
  EXPECT_FALSE(binds());
  put("v2/ours/cpu.max", fmt::format("{} 100000", cpus.size() * 100'000 - 50'000));
  EXPECT_TRUE(binds());
}

TEST_F(Cgroups, neither_version_s_word_for_no_limit_is_a_limit) {
  put("cgroup", "0::/");
  mount("/", "all", "cgroup2 cgroup2 rw");
  put("all/cpu.max", "max 100000");
  put("all/memory.max", "max");
  put("all/cpu.cfs_quota_us", "-1");
  put("all/cpu.cfs_period_us", "100000");
  put("all/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(cores(), std::nullopt);
  EXPECT_EQ(memory(), std::nullopt);
}

TEST_F(Cgroups, the_limit_of_a_mounted_group_that_is_not_ours_does_not_count) {
  put("cgroup", "0::/ours");
  mount("/theirs", "v2", "cgroup2 cgroup2 rw");
  put("v2/cpu.max", "1000 100000");
  EXPECT_EQ(cores(), std::nullopt);
}

}  // namespace
}  // namespace farblock::os
