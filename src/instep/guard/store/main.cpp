// Serves the ranks' TCPStore on the listening socket that is its standard input, until it is killed.
//
// torchrun serves the store itself, so that it outlives rank 0. This program does the same for a supervisor
// that never loads torch. With --link it is such a supervisor's client of a store instead.

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <csignal>
#include <iostream>

#include "instep/guard/store/link.hpp"

int main(int argc, char** argv) {
  const bool links = argc > 4 && std::string_view(argv[1]) == "--link";
  const bool for_hosts = argc == 3 && std::string_view(argv[2]) == "--for-hosts";
  // Slurm signals every process of a job, and the hosts need each other while they save.
  for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) {
    if (links || for_hosts) {
      std::signal(number, SIG_IGN);
    }
  }
  if (links) {
    instep::store::Link(argv[2], argv[3]).run(std::span(argv, argc).subspan(4));
  }
  try {
    sockaddr_in6 address{};  // the port is at the same place in an IPv4 address
    socklen_t size = sizeof(address);
    if ((argc != 2 && !for_hosts) ||
        getsockname(STDIN_FILENO, reinterpret_cast<sockaddr*>(&address), &size) != 0) {
      std::cerr << "usage: store HOST [--for-hosts] < LISTENING-SOCKET, or store --link HOST PORT MAILBOX... "
                   "< SOCKET\n";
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
