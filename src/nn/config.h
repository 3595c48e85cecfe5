#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace ferrule {

// Checked reading of config.json and its like. Null counts as absent, and errors name the file and key.
class Config {
 public:
  Config(const Json& object, std::string origin);
  static Config read(const std::filesystem::path& path);

  const Json& json() const { return *object_; }
  const std::string& origin() const { return origin_; }
  bool has(std::string_view key) const { return find(key) != nullptr; }
  bool is_null(std::string_view key) const;

  // Without a fallback the key is required.
  int64_t size(std::string_view key, std::optional<int64_t> fallback = {}) const;   // from 1
  int64_t count(std::string_view key, std::optional<int64_t> fallback = {}) const;  // from 0
  int64_t size_up_to(std::string_view key, int64_t most) const;
  double number(std::string_view key, std::optional<double> fallback = {}) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, std::optional<std::string> fallback = {}) const;
  // The index of its text among `names`; 0 where it is absent.
  size_t choice(std::string_view key, std::initializer_list<std::string_view> names) const;
  // These three are empty where the key is absent.
  std::vector<std::string> texts(std::string_view key) const;
  std::vector<int32_t> ids(std::string_view key) const;  // one id or a list
  Config section(std::string_view key) const;

  // For a setting of the makers' own code that has one value in every release, given as JSON.
  void require(std::string_view key, std::string_view only) const;
  [[noreturn]] void refuse(std::string_view key, std::string_view reason) const;

 private:
  const Json* find(std::string_view key) const;

  std::shared_ptr<const Json> object_;
  std::string origin_;
};

}  // namespace ferrule
