// Makes orphans, and keeps stopping and continuing some of them, for as many seconds as it is told.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

// Returns their process group.
static pid_t orphans(int count) {
  pid_t leader = fork();
  if (!leader) {
    setpgid(0, 0);
    while (count--)
      if (!fork()) alarm(120), pause(), _exit(0);
    _exit(0);
  }
  if (leader < 0) exit(1);
  return waitpid(leader, NULL, 0);
}

int main(int argc, char **argv) {
  if (argc < 3) return 2;
  time_t end = time(NULL) + atoi(argv[1]);
  int count = atoi(argv[2]);
  signal(SIGTERM, SIG_IGN);
  // Each wait looks at these first, which slows it down.
  orphans(count * 3);
  pid_t groups[] = {orphans(count), orphans(count)};
  for (int turn = 0; time(NULL) < end; turn ^= 1) killpg(groups[turn], SIGCONT), killpg(groups[turn], SIGSTOP);
  puts("outlived");
}
