// MPICH's launcher listens on every interface, without authentication, and has no setting for that. Our copy of it is
// linked with this library first, whose bind() narrows "every interface" to the address in FERRULE_LISTEN_ADDRESS.
#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int bind(int socket, const sockaddr* address, socklen_t size) noexcept {
  const char* wanted = std::getenv("FERRULE_LISTEN_ADDRESS");
  sockaddr_in narrowed{};
  if (wanted != nullptr && address != nullptr && size == sizeof(narrowed) && address->sa_family == AF_INET) {
    std::memcpy(&narrowed, address, size);
    if (narrowed.sin_addr.s_addr == INADDR_ANY && inet_pton(AF_INET, wanted, &narrowed.sin_addr) == 1)
      return static_cast<int>(syscall(SYS_bind, socket, &narrowed, size));
  }
  return static_cast<int>(syscall(SYS_bind, socket, address, size));
}
