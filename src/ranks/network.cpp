#include "ranks/network.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "core/os.h"
#include "core/rank_process.h"

namespace ferrule {
namespace {

constexpr const char* kListenAddress = "FERRULE_LISTEN_ADDRESS";  // see backend/mpi/listen_address.cpp
constexpr const char* kHostAddresses = "FERRULE_HOST_ADDRESSES";

bool is_loopback(std::string_view host) { return host == "localhost" || host.starts_with("127."); }

std::string without_user(const std::string& host) { return host.substr(host.find('@') + 1); }

std::string joined(const std::set<std::string>& words) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : ",") + word;
  return text;
}

void set_default(const char* name, const std::string& value) {
  if (!os::environment(name)) os::set_environment(name, value);
}

}  // namespace

RankNetwork::RankNetwork(const std::string& own_host, std::span<const RankSpec> ranks) {
  std::set<std::string> others;
  for (const RankSpec& rank : ranks) {
    if (rank.host != own_host && !is_loopback(rank.host)) others.insert(without_user(rank.host));
  }
  is_local = others.empty();
  if (is_local) {
    own_name = "127.0.0.1";
    variables = {
        {kListenAddress, own_name}, {"UCX_TLS", "tcp,self"}, {"UCX_NET_DEVICES", "lo"}, {"NCCL_SOCKET_IFNAME", "=lo"}};
    return;
  }

  std::set<std::string> addresses;
  std::set<std::string> sources;  // this machine's, on the ways to them
  bool knows_all = true;          // a name may be one that only ssh knows
  for (const std::string& host : others) {
    const auto address = os::ipv4_address_of(host);
    const auto route = address ? os::route_to(*address) : std::nullopt;
    knows_all = knows_all && route;
    if (!route) continue;
    addresses.insert(*address);
    sources.insert(route->source);
  }
  std::erase_if(sources, is_loopback);

  // A name of this machine may stand for another address here than on the other hosts, so the routes count instead.
  const std::string named = without_user(own_host);
  const auto is_address = [](const std::string& text) {
    return !is_loopback(text) && text != "0.0.0.0" && os::ipv4_address_of(text) == text;
  };
  std::string listened = os::environment(kListenAddress).value_or(named);
  if (!is_address(listened)) {
    const bool is_clear = knows_all && sources.size() == 1 && !os::environment(kListenAddress);
    listened = is_clear ? *sources.begin() : "";
  }
  own_name = !listened.empty() ? listened : is_loopback(named) ? "" : named;
  if (!listened.empty()) variables[kListenAddress] = listened;
  if (listened.empty() && !knows_all) return;
  addresses.merge(listened.empty() ? sources : std::set{listened});
  variables[kHostAddresses] = joined(addresses);
}

void choose_interfaces() {
  std::set<std::string> devices;
  std::istringstream addresses(os::environment(kHostAddresses).value_or(""));
  for (std::string address; std::getline(addresses, address, ',');) {
    const auto route = os::route_to(address);
    if (route && !is_loopback(route->source)) devices.insert(route->interface);
  }
  if (devices.empty()) return;
  set_default("NCCL_SOCKET_IFNAME", '=' + joined(devices));
  if (os::environment("UCX_NET_DEVICES")) return;
  // InfiniBand and RoCE open no port, and stay in use.
  devices.merge(os::rdma_ports());
  os::set_environment("UCX_NET_DEVICES", joined(devices));
  set_default("UCX_TCP_BRIDGE_ENABLE", "yes");  // UCX passes over a bridge otherwise
}

}  // namespace ferrule
