#include "hub/http_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <thread>
#include <utility>

#include "core/os.h"

namespace ferrule {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMaxRedirects = 10;
constexpr auto kPollInterval = std::chrono::milliseconds(50);

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

// "https://host:443". Unlike a whole URL it holds no secret, so messages show this.
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  const bool valid = curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) == CURLUE_OK;
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    const std::unique_ptr<char, decltype(&curl_free)> owner(text, curl_free);
    return lower_case(text != nullptr ? text : "");
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (!valid || (scheme != "http" && scheme != "https")) {
    throw InputError("'{}' is not an http or https address", url.substr(0, url.find('?')));
  }
  return format_text("{}://{}:{}", scheme, part(CURLUPART_HOST), part(CURLUPART_PORT));
}

// By Retry-After, in seconds or as a date, or by the hub's RateLimit header, such as `"api";r=0;t=55`.
Seconds asked_pause(const HttpResponse& response) {
  const std::string after = response.header("retry-after");
  if (!after.empty() && after.find_first_not_of("0123456789") == std::string::npos)
    return Seconds(std::strtod(after.c_str(), nullptr));
  if (const time_t date = curl_getdate(after.c_str(), nullptr); date > 0)
    return Seconds(std::max(0.0, std::difftime(date, std::time(nullptr))));
  std::string limit = response.header("ratelimit");
  std::erase(limit, ' ');
  constexpr std::string_view kUsedUp = ";r=0;t=";
  const size_t at = limit.find(kUsedUp);
  return Seconds(at == std::string::npos ? 0 : std::strtol(&limit[at + kUsedUp.size()], nullptr, 10));
}

// One request on its way.
class Transfer {
 public:
  Transfer(CURLM* connections, const HttpRequest& request, const std::string& url)
      : connections_(connections), request_(request), origin_(origin_of(url)) {
    if (!handle_) throw Error("cannot start libcurl");
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_USERAGENT, "ferrule");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_QUICK_EXIT, 1L);  // giving up must not wait for a name lookup
    set(CURLOPT_ERRORBUFFER, reason_.data());
    set(CURLOPT_BUFFERSIZE, 1L << 19);
    set(CURLOPT_NOBODY, request.receive ? 0L : 1L);
    set(CURLOPT_WRITEFUNCTION, &Transfer::on_body);
    set(CURLOPT_WRITEDATA, this);
    const std::string last_byte =
        request.most_bytes > 0 ? std::to_string(request.first_byte + request.most_bytes - 1) : "";
    if (request.first_byte > 0 || request.most_bytes > 0)
      set(CURLOPT_RANGE, format_text("{}-{}", request.first_byte, last_byte).c_str());
    // A package has its own, since libcurl looks where it was first installed.
    if (const auto own = os::own_file("cacert.pem"); std::filesystem::exists(own)) set(CURLOPT_CAINFO, own.c_str());
    for (const char* variable : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {  // the last one set wins
      if (const auto file = os::environment(variable)) set(CURLOPT_CAINFO, file->c_str());
    }
    if (const auto folder = os::environment("SSL_CERT_DIR")) set(CURLOPT_CAPATH, folder->c_str());
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { curl_multi_remove_handle(connections_, handle_.get()); }

  const std::string& origin() const { return origin_; }

  void authorize(const std::string& token) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, token.c_str());
  }

  HttpResponse run() {
    check(curl_multi_add_handle(connections_, handle_.get()));
    for (int running = 1;;) {
      interruptible_pause(Seconds(0));
      check(curl_multi_perform(connections_, &running));
      if (running == 0) break;
      if (Clock::now() - last_heard_ > request_.patience) {
        throw NetworkError("{} sent nothing for {:g} s", origin_, request_.patience.count());
      }
      check(curl_multi_poll(connections_, nullptr, 0, static_cast<int>(kPollInterval.count()), nullptr));
    }
    int left = 0;
    const CURLMsg* outcome = curl_multi_info_read(connections_, &left);
    if (failure_) std::rethrow_exception(failure_);
    check(outcome != nullptr ? outcome->data.result : CURLE_FAILED_INIT);
    return response();
  }

  // Absolute, or empty if the response is no redirect.
  std::string redirect() const {
    const char* url = nullptr;
    curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &url);
    return url != nullptr ? url : "";
  }

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(handle_.get(), option, value);
  }

  static void check(CURLMcode code) {
    if (code != CURLM_OK) throw Error("libcurl failed: {}", curl_multi_strerror(code));
  }

  void check(CURLcode code) const {
    if (code == CURLE_OK) return;
    const char* reason = reason_[0] != '\0' ? reason_.data() : curl_easy_strerror(code);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
      throw Error("cannot trust {}: {}; set SSL_CERT_FILE to your system's certificate bundle", origin_, reason);
    }
    throw NetworkError("the request to {} failed: {}", origin_, reason);
  }

  const HttpResponse& response() {
    if (response_.status != 0) return response_;
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &response_.status);
    for (curl_header* header = nullptr; (header = curl_easy_nextheader(handle_.get(), CURLH_HEADER, -1, header));) {
      response_.headers[lower_case(header->name)] = header->value;
    }
    return response_;
  }

  // No exception may cross libcurl. Only a wanted body counts as a sign of life, so an endless error page ends too.
  static size_t on_body(char* data, size_t, size_t size, void* context) noexcept {
    auto& transfer = *static_cast<Transfer*>(context);
    try {
      if (transfer.response().succeeded()) {
        transfer.request_.receive(transfer.response(), {data, size});
        transfer.last_heard_ = Clock::now();
      }
      return size;
    } catch (...) {
      transfer.failure_ = std::current_exception();
      return CURL_WRITEFUNC_ERROR;
    }
  }

  CURLM* connections_;
  const HttpRequest& request_;
  std::string origin_;
  std::array<char, CURL_ERROR_SIZE> reason_{};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle_{curl_easy_init(), curl_easy_cleanup};
  HttpResponse response_;
  std::exception_ptr failure_;
  Clock::time_point last_heard_ = Clock::now();
};

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::string HttpResponse::described() const {
  constexpr size_t kMostBytes = 400;
  std::string text = format_text("HTTP status {}", status);
  if (const std::string code = header("x-error-code"); !code.empty()) text += ", " + code.substr(0, kMostBytes);
  if (const std::string reason = header("x-error-message"); !reason.empty())
    text += ": " + reason.substr(0, kMostBytes);
  return text;
}

HttpClient::HttpClient(const std::string& trusted_url, std::string token)
    : trusted_origin_(origin_of(trusted_url)), token_(std::move(token)) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started == CURLE_OK) connections_.reset(curl_multi_init(), curl_multi_cleanup);
  if (!connections_) throw Error("cannot start libcurl");
}

HttpResponse HttpClient::send(const HttpRequest& request) {
  std::string url = request.url;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    Transfer transfer(connections_.get(), request, url);
    if (!token_.empty() && transfer.origin() == trusted_origin_) transfer.authorize(token_);
    HttpResponse response = transfer.run();
    if (response.status == 408 || response.status == 429 || response.status >= 500) {
      NetworkError error("{} answered with {}", transfer.origin(), response.described());
      error.asked_pause = asked_pause(response);
      throw NetworkError(error);
    }
    url = transfer.redirect();
    if (url.empty() || (request.stop_at && request.stop_at(response))) return response;
    if (transfer.origin().starts_with("https:") && origin_of(url).starts_with("http:")) {
      throw Error("{} redirects to the unencrypted {}", transfer.origin(), origin_of(url));
    }
  }
  throw Error("{} redirects more than {} times", origin_of(request.url), kMaxRedirects);
}

std::string url_escaped(std::string_view text, std::string_view spared) {
  const std::string plain = format_text("-._~{}", spared);
  std::string escaped;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool stays = (byte < 128 && std::isalnum(byte) != 0) || plain.find(letter) != std::string::npos;
    escaped += stays ? std::string(1, letter) : format_text("%{:02X}", byte);
  }
  return escaped;
}

void interruptible_pause(Seconds duration) {
  const auto end = Clock::now() + duration;
  while (!os::stop_requested()) {
    if (Clock::now() >= end) return;
    std::this_thread::sleep_for(kPollInterval);
  }
  throw Interrupted("the download was stopped; the same command resumes it");
}

}  // namespace ferrule
