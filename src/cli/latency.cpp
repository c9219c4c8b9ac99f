#include "cli/latency.h"

#include "os/text/lists.h"

namespace farblock::cli {
namespace {

std::array<std::pair<const char*, double>, 6> figures_of(const tools::HdrHistogram& latencies) {
  const auto us = [](Duration time) { return static_cast<double>(time.count()) / 1000; };
  return {{{"min", us(latencies.min())},
           {"mean", us(latencies.mean())},
           {"p50", us(latencies.percentile(0.5))},
           {"p99", us(latencies.percentile(0.99))},
           {"p999", us(latencies.percentile(0.999))},
           {"max", us(latencies.max())}}};
}

}  // namespace

Json latency_json(const tools::HdrHistogram& latencies) {
  Json json = Json::object();
  for (const auto& [name, us] : figures_of(latencies)) json.set(name, us);
  return json;
}

std::string latency_text(const tools::HdrHistogram& latencies) {
  const auto text = [](const auto& one) { return fmt::format("{} {:.1f}", one.first, one.second); };
  return join(texts_of(figures_of(latencies), text), "  ");
}

}  // namespace farblock::cli
