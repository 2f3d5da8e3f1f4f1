// usage: load PROCESSES THREADS OPENS
// Every thread of every process starts at the same moment, and opens an allowed file, a new file and a
// denied file over and over. Exits 0 if each call had the right result.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static int gate[2], opens;

static void *work(void *unused) {
  char byte;
  if (read(gate[0], &byte, 1)) exit(3);
  for (int i = 0; i < opens; i++) {
    int fd = i % 8 == 1 ? open("out", O_WRONLY | O_CREAT, 0666) : open(i % 64 == 2 ? ".env" : "src/main.js", O_RDONLY);
    if (i % 64 == 2 ? fd >= 0 || errno != EACCES : fd < 0 || close(fd)) exit(1);
  }
  return unused;
}

int main(int argc, char **argv) {
  if (argc != 4 || pipe(gate)) return 2;
  int processes = atoi(argv[1]), threads = atoi(argv[2]), status, failed = 0;
  opens = atoi(argv[3]);
  for (int i = 0; i < processes; i++) {
    pid_t pid = fork();
    if (pid < 0) return 2;
    if (pid) continue;
    pthread_t all[threads];
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 17);
    for (int t = 0; t < threads; t++)
      if (pthread_create(&all[t], &small, work, NULL)) return 2;
    close(gate[1]);
    for (int t = 0; t < threads; t++) pthread_join(all[t], NULL);
    return 0;
  }
  close(gate[1]);
  while (wait(&status) > 0) failed |= status;
  return failed != 0;
}
