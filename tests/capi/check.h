// What the tests of the C API share. A failed check ends the program, and says where.
#pragma once

#include <farblock/farblock.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

void check_true(bool holds, const char* what, const char* file, int line);
void check_status(farblock_status status, farblock_status wanted, const char* words,
                  const char* file, int line);

#define CHECK(condition) check_true(condition, #condition, __FILE__, __LINE__)
#define OK(call) check_status(call, FARBLOCK_OK, "", __FILE__, __LINE__)
/// The call must give FARBLOCK_`code`, and a message that has `words`.
#define FAILS(call, code, words) check_status(call, FARBLOCK_##code, words, __FILE__, __LINE__)
#define SAME_TEXT(left, right) CHECK(strcmp(left, right) == 0)

/// A flag that no version knows.
enum { UNKNOWN_FLAG = 1 << 30 };

// From faults.cpp.

/// Makes this thread's allocation in C++ fail after `successes` others, once.
void fail_allocation_after(int successes);
/// Whether that allocation has been made. It disarms the failure.
bool allocation_failed(void);
size_t allocations_of_this_thread(void);
/// These throw a std::runtime_error. The first one's says `text`.
void throw_in_task(void* text);
void throw_in_event(void* user_data, farblock_endpoint* endpoint);
void throw_in_shared_event(void* user_data, const farblock_shared_endpoint* endpoint);
bool throw_in_progress(void* user_data, uint64_t done_bytes, uint64_t total_bytes);
/// It first counts its call in the int at `user_data`.
void throw_in_log(void* user_data, farblock_log_level level, const char* line);

// The suites. Each runs in a scratch folder.

void test_errors(void);
void test_keys(void);
void test_connections(const char* address);
void test_operations(const char* address);
void test_worker_pools(const char* address);
/// `target` serves a RAM volume `v` of 1 MiB.
void test_disks(const char* target);
/// `target` has an empty pool, which the key in the file `manager.key` may manage. It also knows
/// `reader.key`.
void test_volumes(const char* target);

#ifdef __cplusplus
}
#endif
