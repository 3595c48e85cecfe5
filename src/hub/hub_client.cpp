#include "hub/hub_client.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "core/files.h"
#include "core/json.h"
#include "core/log.h"
#include "hub/hub_token.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

constexpr int kAttempts = 6;
constexpr size_t kMaxListingBytes = size_t{64} << 20;
constexpr size_t kSha1Digits = 40;
constexpr size_t kSha256Digits = 64;

std::optional<std::string> first_set(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    if (auto value = os::environment(variable)) return value;
  }
  return std::nullopt;
}

fs::path expand_home(const std::string& path) {
  if (!path.starts_with("~/")) return path;
  const auto home = os::environment("HOME");
  if (!home) throw InputError("HOME is not set, so there is no place for downloads; set HF_HOME to a folder");
  return *home + path.substr(1);
}

bool is_true(const std::optional<std::string>& setting) {
  std::string word = setting.value_or("");
  std::ranges::transform(word, word.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return word == "1" || word == "true" || word == "yes" || word == "on";
}

// Capped, because every wait must end.
Seconds patience_from(const char* variable) {
  const std::string text = os::environment(variable).value_or("10");
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !(seconds > 0)) throw InputError("{} must be a number of seconds, not '{}'", variable, text);
  return Seconds(std::min(seconds, 600.0));
}

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

uint64_t size_or_zero(const fs::path& path) {
  std::error_code missing;
  const uint64_t size = fs::file_size(path, missing);
  return missing ? 0 : size;
}

// The hub tags a large file with its SHA-256, and a small one with the SHA-1 of its git object. A mirror may have
// tags of its own, which leaves only the size to check.
bool matches_tag(const fs::path& path, const RemoteFile& remote) {
  const bool git_object = is_hex(remote.tag, kSha1Digits);
  if (!git_object && !is_hex(remote.tag, kSha256Digits)) return true;
  const auto require = [](int status) {
    if (status != 1) throw Error("OpenSSL cannot compute a checksum");
  };
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  require(hash ? EVP_DigestInit_ex(hash.get(), git_object ? EVP_sha1() : EVP_sha256(), nullptr) : 0);
  if (git_object) {
    const std::string prefix = format_text("blob {}", remote.size) + '\0';
    require(EVP_DigestUpdate(hash.get(), prefix.data(), prefix.size()));
  }
  os::File file(path, os::File::Mode::Read);
  std::vector<std::byte> block(size_t{1} << 20);
  while (const size_t count = file.read_some(block)) {
    interruptible_pause(Seconds(0));
    require(EVP_DigestUpdate(hash.get(), block.data(), count));
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  require(EVP_DigestFinal_ex(hash.get(), digest.data(), &length));
  std::string digits;
  for (unsigned i = 0; i < length; ++i) digits += format_text("{:02x}", digest.at(i));
  return digits == remote.tag;
}

RepoListing parse_listing(const std::string& text, const std::string& origin) {
  try {
    const Json answer = parse_json(text, origin);
    RepoListing listing{answer.at("sha").get<std::string>()};
    if (!is_commit_hash(listing.commit)) throw Error("{} gives '{}' as the commit hash", origin, listing.commit);
    for (const Json& sibling : answer.at("siblings")) listing.files.push_back(sibling.at("rfilename"));
    return listing;
  } catch (const InputError& error) {
    throw Error("{}; a proxy or a sign-in page may be in the way", error.what());
  } catch (const Json::exception&) {
    throw Error("{} lacks the commit hash or the files; check HF_ENDPOINT", origin);
  }
}

std::vector<std::string> parse_tree(const std::string& text, const std::string& origin) try {
  std::vector<std::string> names;
  for (const Json& entry : parse_json(text, origin)) {
    if (entry.at("type") == "file") names.push_back(entry.at("path"));
  }
  return names;
} catch (const InputError& error) {
  throw Error("{}; a proxy or a sign-in page may be in the way", error.what());
} catch (const Json::exception&) {
  throw Error("{} is no list of files; check HF_ENDPOINT", origin);
}

// From a Link header, such as `<URL>; rel="next"`. Empty on the last page.
std::string next_page(const std::string& links) {
  const size_t relation = std::min(links.find("rel=\"next\""), links.find("rel=next"));
  const size_t start = relation == std::string::npos ? relation : links.rfind('<', relation);
  return start == std::string::npos ? "" : links.substr(start + 1, links.find('>', start) - start - 1);
}

std::string handed_token;

}  // namespace

std::string hub_token_in_environment() {
  if (is_true(os::environment("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return "";
  return first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}).value_or("");
}

void use_hub_token(std::string token) { handed_token = std::move(token); }

HubSettings HubSettings::from_environment() {
  HubSettings settings;
  settings.endpoint = os::environment("HF_ENDPOINT").value_or("https://huggingface.co");
  settings.endpoint.erase(settings.endpoint.find_last_not_of('/') + 1);
  settings.offline = is_true(first_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  settings.metadata_patience = patience_from("HF_HUB_ETAG_TIMEOUT");
  settings.download_patience = patience_from("HF_HUB_DOWNLOAD_TIMEOUT");

  const std::string home =
      os::environment("HF_HOME").value_or(os::environment("XDG_CACHE_HOME").value_or("~/.cache") + "/huggingface");
  settings.cache = expand_home(first_set({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}).value_or(home + "/hub"));

  if (is_true(os::environment("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return settings;
  const std::string token_file = os::environment("HF_TOKEN_PATH").value_or(home + "/token");
  if (std::string token = handed_token.empty() ? hub_token_in_environment() : handed_token; !token.empty()) {
    settings.token = std::move(token);
  } else if (!token_file.starts_with("~/") || os::environment("HOME")) {
    if (size_or_zero(expand_home(token_file)) > 0) settings.token = read_file(expand_home(token_file));
  }
  // Tokens are visible ASCII; this drops line ends and a byte order mark.
  std::erase_if(settings.token, [](unsigned char letter) { return letter <= ' ' || letter > '~'; });
  return settings;
}

bool is_commit_hash(std::string_view text) { return is_hex(text, kSha1Digits) || is_hex(text, kSha256Digits); }

HubClient::HubClient(const HubSettings& settings, RepoId repo)
    : settings_(settings), repo_(std::move(repo)), http_(settings.endpoint, settings.token) {}

HttpResponse HubClient::get(const std::string& url, bool retry, std::string& text) {
  const auto receive = [&](const HttpResponse&, std::string_view piece) {
    text += piece;
    if (text.size() > kMaxListingBytes)
      throw Error("the hub's listing of {} is larger than {}", repo_.name, format_bytes(kMaxListingBytes));
  };
  HttpResponse response;
  const auto attempt = [&] {
    text.clear();
    response = http_.send({.url = url, .patience = settings_.metadata_patience, .receive = receive});
  };
  retry ? persist(attempt) : attempt();
  return response;
}

RepoListing HubClient::list(bool retry, const std::string& whole_commit) {
  std::string text;
  check(get(format_text("{}/api/{}/{}/revision/{}", settings_.endpoint, repo_.kind(), repo_.name,
                        url_escaped(repo_.revision)),
            retry, text),
        "");
  RepoListing listing = parse_listing(text, format_text("the hub's listing of {}", repo_.name));
  if (listing.commit != whole_commit) complete(listing, retry);
  return listing;
}

// The files that come with a revision are cut without a sign in a large repository. Its tree has all, page by page.
void HubClient::complete(RepoListing& listing, bool retry) {
  constexpr size_t kSurelyWhole = 1000;  // files
  constexpr int kMaxPages = 10'000;
  const std::string origin = format_text("the hub's tree of {}", repo_.name);
  std::string url =
      format_text("{}/api/{}/{}/tree/{}?recursive=true", settings_.endpoint, repo_.kind(), repo_.name, listing.commit);
  std::set<std::string> names(listing.files.begin(), listing.files.end());
  for (int page = 0; !url.empty(); ++page) {
    if (page == kMaxPages) throw Error("{} has over {} pages", origin, kMaxPages);
    std::string text;
    const HttpResponse response = get(url, retry, text);
    if (!response.succeeded() && page == 0 && names.size() < kSurelyWhole) return;  // a mirror without that route
    check(response, "the tree");
    for (const std::string& name : parse_tree(text, origin)) {
      if (names.insert(name).second) listing.files.push_back(name);
    }
    url = next_page(response.header("link"));
    if (url.starts_with('/'))
      url.insert(0, settings_.endpoint.substr(0, settings_.endpoint.find('/', sizeof("https://"))));
  }
}

RemoteFile HubClient::describe(const std::string& commit, const std::string& name) {
  // A large file's facts come with the redirect to the storage host, whose own tag is no checksum.
  const auto has_facts = [](const HttpResponse& response) {
    return !response.header("x-linked-etag").empty() && !response.header("x-linked-size").empty();
  };
  HttpResponse response;
  persist([&] {
    response =
        http_.send({.url = file_url(commit, name), .patience = settings_.metadata_patience, .stop_at = has_facts});
  });
  const bool linked = has_facts(response);
  if (!linked) check(response, name);

  RemoteFile file{name, commit, response.header(response.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag")};
  if (file.tag.starts_with("W/")) file.tag.erase(0, 2);
  std::erase(file.tag, '"');
  if (file.tag.empty() || file.tag.size() > 128 || file.tag.starts_with('.') || url_escaped(file.tag) != file.tag) {
    throw Error("the hub gives {} of {} the unusable tag '{}'; check HF_ENDPOINT", name, repo_.name, file.tag);
  }
  const std::string size = response.header(linked ? "x-linked-size" : "content-length");
  if (std::from_chars(size.data(), size.data() + size.size(), file.size).ec != std::errc()) {
    throw Error("the hub does not give the size of {} of {}; check HF_ENDPOINT", name, repo_.name);
  }
  return file;
}

// The hub's storage answers 400 to a request for tens of gigabytes at once.
void HubClient::get_part(const RemoteFile& file, uint64_t first_byte,
                         const std::function<void(const HttpResponse&, std::string_view piece)>& receive) {
  constexpr uint64_t kLargestRange = uint64_t{8} << 30;
  constexpr uint64_t kSmallestRange = 4096;
  while (true) {
    const uint64_t asked = std::min(range_bytes_, file.size - first_byte);
    const HttpResponse response = http_.send({.url = file_url(file.commit, file.name),
                                              .patience = settings_.download_patience,
                                              .first_byte = first_byte,
                                              .receive = receive,
                                              .most_bytes = asked});
    const uint64_t shorter = std::min((asked > 0 ? asked : file.size) / 4, kLargestRange);
    if (response.status != 400 || shorter < kSmallestRange) return check(response, file.name);
    range_bytes_ = shorter;
  }
}

std::string HubClient::fetch_start(const RemoteFile& file, uint64_t bytes) {
  struct Enough : std::exception {};
  std::string start;
  const auto receive = [&](const HttpResponse&, std::string_view piece) {
    start += piece.substr(0, bytes - start.size());
    if (start.size() == bytes) throw Enough();
  };
  try {
    persist([&] {
      start.clear();
      while (start.size() < file.size) {
        const size_t before = start.size();
        get_part(file, before, receive);
        if (start.size() < file.size && (range_bytes_ == 0 || start.size() != before + range_bytes_))
          throw NetworkError("{} ended after {} bytes", file.name, start.size());
      }
    });
  } catch (const Enough&) {
    return start;
  }
  return start;
}

void HubClient::download(const RemoteFile& file, const fs::path& partial,
                         const std::function<void(uint64_t done)>& progress) {
  if (size_or_zero(partial) > file.size) fs::remove(partial);
  const uint64_t needed = file.size - size_or_zero(partial);
  if (const uint64_t free = fs::space(partial.parent_path()).available; needed > free) {
    throw Error("{} needs {} more, and the disk of {} has {} free; make room or set HF_HOME to another disk", file.name,
                format_bytes(needed), settings_.cache.string(), format_bytes(free));
  }
  // What an earlier run left may be what is wrong, so a mismatch earns one fresh start.
  for (int pass = 0; pass < 2; ++pass) {
    uint64_t furthest = size_or_zero(partial);
    persist([&] { append_rest(file, partial, progress); },
            [&] { return std::exchange(furthest, std::max(furthest, size_or_zero(partial))) < size_or_zero(partial); });
    if (matches_tag(partial, file)) return;
    fs::remove(partial);
  }
  throw Error("{} of {} was downloaded twice, and does not match its checksum {}", file.name, repo_.name, file.tag);
}

void HubClient::append_rest(const RemoteFile& file, const fs::path& partial,
                            const std::function<void(uint64_t done)>& progress) {
  os::File output(partial, os::File::Mode::Append);
  uint64_t done = output.size();
  bool started = false;
  const auto receive = [&](const HttpResponse& response, std::string_view piece) {
    if (!std::exchange(started, true)) {
      if (response.status != 206) {  // the server ignored the range, and sends it all
        fs::resize_file(partial, 0);
        done = 0;
      } else if (!response.header("content-range").starts_with(format_text("bytes {}-", done))) {
        fs::resize_file(partial, 0);
        throw NetworkError("the hub sent the wrong part of {}", file.name);
      }
    }
    if (piece.size() > file.size - done) throw Error("{} is longer than the {} bytes announced", file.name, file.size);
    output.write(piece);
    done += piece.size();
    progress(done);
  };
  while (done < file.size) {
    progress(done);
    const uint64_t before = done;
    started = false;
    get_part(file, before, receive);
    if (done < file.size && (range_bytes_ == 0 || done != before + range_bytes_))
      throw NetworkError("{} ended after {} of {} bytes", file.name, done, file.size);
  }
  output.sync();
}

std::string HubClient::repo_url() const {
  return settings_.endpoint + (repo_.is_dataset ? "/datasets/" : "/") + repo_.name;
}

std::string HubClient::file_url(const std::string& commit, const std::string& name) const {
  return format_text("{}/resolve/{}/{}", repo_url(), commit, url_escaped(name, "/"));
}

void HubClient::check(const HttpResponse& response, const std::string& file) const {
  if (response.succeeded()) return;
  const std::string code = response.header("x-error-code");
  const char* token_advice = settings_.token.empty() ? "set HF_TOKEN" : "check that your token gives access to it";
  if (code == "GatedRepo") {
    throw InputError("{} is gated: accept its terms at {}, and {}", repo_.name, repo_url(), token_advice);
  }
  if (code == "RevisionNotFound") throw InputError("{} has no revision '{}'", repo_.name, repo_.revision);
  // The hub answers 401 for a repository that does not exist, so as not to reveal private ones.
  if (file.empty() && (response.status == 401 || response.status == 403 || response.status == 404)) {
    throw InputError(
        "'{}' is neither a folder here nor a {} at {} ({}); check the spelling, and if it is "
        "private, {}",
        repo_.name, repo_.is_dataset ? "data set" : "model", settings_.endpoint, response.described(), token_advice);
  }
  throw Error("cannot get {} of {}: {}", file.empty() ? "the listing" : file, repo_.name, response.described());
}

void HubClient::persist(const std::function<void()>& attempt, const std::function<bool()>& advanced) const {
  const Seconds first_pause = std::min(Seconds(0.5), settings_.download_patience / 20);
  constexpr Seconds kLongestPause{900};  // the hub counts requests in windows of five minutes
  for (int failures = 1;; ++failures) {
    Seconds asked{0};
    try {
      attempt();
      return;
    } catch (const NetworkError& error) {
      if (advanced && advanced()) failures = 1;
      if (failures == kAttempts) {
        throw NetworkError("{}; gave up after {} attempts. The same command resumes the download", error.what(),
                           kAttempts);
      }
      asked = error.asked_pause;
      if (asked > kLongestPause) throw NetworkError("{}, and asks to try again in {:g} s", error.what(), asked.count());
      notice("{}; trying again{}", error.what(),
             asked > Seconds(0) ? format_text(" in {:g} s, as it asks", asked.count()) : "");
    }
    interruptible_pause(asked + first_pause * (1 << (failures - 1)));
  }
}

}  // namespace ferrule
