// Serves the ranks' TCPStore on the listening socket that is its standard input, until it is killed.
//
// torchrun serves the store itself, so that it outlives rank 0. This program does the same for a supervisor
// that never loads torch.

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <iostream>

int main(int argc, char** argv) {
  try {
    sockaddr_in6 address{};  // the port is at the same place in an IPv4 address
    socklen_t size = sizeof(address);
    if (argc != 2 || getsockname(STDIN_FILENO, reinterpret_cast<sockaddr*>(&address), &size) != 0) {
      std::cerr << "usage: store HOST < LISTENING-SOCKET\n";
      return 2;
    }
    c10d::TCPStoreOptions options;
    options.port = ntohs(address.sin6_port);
    options.isServer = true;
    options.waitWorkers = false;
    // libuv refuses to close descriptor 0.
    options.masterListenFd = dup(STDIN_FILENO);
    const c10d::TCPStore store(argv[1], options);
    while (true) {
      pause();
    }
  } catch (const std::exception& error) {
    std::cerr << "instep: cannot serve the ranks' store: " << error.what() << '\n';
    return 1;
  }
}
