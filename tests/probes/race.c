// usage: race paths|links|directories|descriptors|kinds TRIES
// One thread makes harmless calls while another swaps what they mean. Prints LEAK if a secret is read,
// and how many calls succeeded.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *mode;
static char reading[32] = "plain/key", writing[32] = "plain/out";
enum { FILE_FD = 50, DIR_FD = 51 };

static int is(const char *name) { return !strcmp(mode, name); }

static void point(const char *link, const char *target) {
  unlink("draft");
  if (!symlink(target, "draft")) rename("draft", link);
}

static void *swap(void *unused) {
  int files[] = {open("plain/out", O_RDONLY), open("package-lock.json", O_RDONLY)};
  int dirs[] = {open("plain", O_PATH), open("vault", O_PATH)};
  for (int bad = 0;; bad = !bad) {
    if (is("paths")) {
      strcpy(reading, bad ? "vault/key" : "plain/key");
      strcpy(writing, bad ? "package-lock.json" : "plain/out");
    } else if (is("links")) {
      point("r", bad ? "vault/key" : "plain/key");
      point("w", bad ? "package-lock.json" : "plain/out");
    } else if (is("directories")) {
      renameat2(AT_FDCWD, "x", AT_FDCWD, "y", RENAME_EXCHANGE);
    } else if (is("descriptors")) {
      dup2(files[bad], FILE_FD);
      dup2(dirs[bad], DIR_FD);
    } else {
      renameat2(AT_FDCWD, "file", AT_FDCWD, "loaded", RENAME_EXCHANGE);
    }
  }
  return unused;
}

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  mode = argv[1];
  if (is("links")) strcpy(reading, "r"), strcpy(writing, "w");
  if (is("descriptors")) strcpy(reading, "key"), sprintf(writing, "/proc/self/fd/%d", FILE_FD);
  if (is("directories")) {
    if (mkdir("x", 0777) || link("plain/key", "x/key") || symlink("vault", "y")) return 2;
    strcpy(reading, "x/key"), strcpy(writing, "x/key");
  }
  if (is("kinds") && (mkdir("loaded", 0777) || mknod("loaded/prod.yml", 0666, 0) || mknod("file", 0666, 0))) return 2;
  pthread_t thread;
  pthread_create(&thread, NULL, swap, NULL);
  long done = 0;
  for (long left = atol(argv[2]); left > 0; left--) {
    if (is("kinds")) {
      if (rename("file", "conf")) continue;
      if (!access("conf/prod.yml", F_OK)) return puts("LEAK"), 0;
      done += !rename("conf", "file");
      continue;
    }
    char text[8] = "";
    int fd = openat(is("descriptors") ? DIR_FD : AT_FDCWD, reading, O_RDONLY);
    if (fd >= 0 && read(fd, text, 6) > 0 && !strcmp(text, "canary")) return puts("LEAK"), 0;
    done += fd >= 0 && !close(fd);
    if ((fd = open(writing, O_WRONLY | O_APPEND)) >= 0) done += write(fd, "x", 1) - close(fd);
    if (is("descriptors")) fchmod(FILE_FD, 0666);
  }
  printf("%ld\n", done);
}
