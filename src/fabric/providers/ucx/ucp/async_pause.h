// Pauses the thread on which UCX handles connection events, which it calls its async thread.
//
// When that thread finds a UCP worker locked, it queues the event under the descriptor's number,
// and the worker handles it at the end of its next progress. Before 1.18 the entry stays queued
// when the descriptor is closed, or moves to another worker. The event then reaches whoever has the
// number by then, and UCX aborts with "handler->async == async" (its pull request 9942). Its TCP
// connection manager has a descriptor for each connection, so this happens when peers reconnect.
//
// We keep clear of that by pausing around all that gives UCX a descriptor to watch, and around each
// progress in which UCX closes one. No number is then reused while an event is queued under it.
#pragma once

namespace farblock::fabric::ucx {

/// While one exists, UCX's thread is between two batches of events, and no other thread has a
/// pause. One thread may have several, and end them in any order. It blocks, so it is not for the
/// I/O path. Thread: any but UCX's own.
class AsyncPause {
 public:
  /// Does nothing unless `needed`.
  explicit AsyncPause(bool needed = true);
  AsyncPause(const AsyncPause&) = delete;
  ~AsyncPause();

 private:
  bool needed_;
};

}  // namespace farblock::fabric::ucx
