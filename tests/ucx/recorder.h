// Stands where the core does, and writes down what a link tells it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fabric/provider.h"

namespace farblock::fabric::ucx {

struct Recorder final : LinkEvents {
  void on_frame(Bytes head, Bytes /*payload*/) override {
    heads.emplace_back(text_of(head));
    if (after_frame) after_frame();
  }
  std::byte* payload_destination(Bytes /*head*/, std::size_t /*payload_bytes*/) override {
    return nullptr;
  }
  void on_immediate(std::uint32_t /*immediate*/, std::size_t /*size_bytes*/) override {}
  void on_done(WorkId /*id*/) override { ++done; }
  void on_writable() override { writable = true; }
  void on_failed(Error cause) override { error = std::move(cause); }
  void on_drained() override { drained = true; }

  std::function<void()> after_frame;
  std::vector<std::string> heads;
  std::size_t done = 0;
  bool writable = false;
  std::optional<Error> error;
  bool drained = false;
};

}  // namespace farblock::fabric::ucx
