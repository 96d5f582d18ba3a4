// An LD_PRELOAD library that traces the system calls that modify a disk store, and injects faults.
//
//   FAULT_DIRECTORY  only paths with this prefix are traced
//   FAULT_TRACE      the file that gets a line for each successful call, and each write to stdout
//   FAULT_QUIET      if set, writes to stdout are not traced
//   FAULT_STEP       the one-based index of the call that fails; consecutive syncs count as one
//   FAULT            "kill"; or "full" or "read-only", which also fail every later call
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// Held from before a call until its line is written, so that the trace preserves the order of calls.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static long step_count;
static int was_sync;

static int equals(const char *a, const char *b) { return a && !strcmp(a, b); }

static int is_watched(const char *path) {
    const char *directory = getenv("FAULT_DIRECTORY");
    return directory && !strncmp(path, directory, strlen(directory));
}

static void write_trace(const char *call, const char *path, const char *other) {
    char line[3 * PATH_MAX];
    int length = snprintf(line, sizeof line, "%s\t%s\t%s\n", call, path, other);
    int file = syscall(SYS_openat, AT_FDCWD, getenv("FAULT_TRACE"), O_WRONLY | O_APPEND | O_CREAT, 0600);
    if (syscall(SYS_write, file, line, length) != length) abort();
    close(file);
}

// Returns the errno that this call must fail with, or 0.
static int inject_fault(const char *call, const char *path) {
    const char *kind = getenv("FAULT"), *step = getenv("FAULT_STEP");
    step_count += !(was_sync && equals(call, "sync"));
    was_sync = equals(call, "sync");
    if (!step || step_count < atol(step)) return 0;
    if (equals(kind, "full") && (equals(call, "unlink") || equals(call, "rmdir"))) return 0;
    write_trace("fault", path, call);
    if (equals(kind, "kill")) kill(getpid(), SIGKILL);
    return equals(kind, "full") ? ENOSPC : EROFS;
}

#define WATCH(call, path, other, system_call)             \
    if (!is_watched(path)) return system_call;            \
    pthread_mutex_lock(&lock);                            \
    int error = inject_fault(call, path);                 \
    long result = error ? -1 : system_call;               \
    if (result < 0) error = error ? error : errno;        \
    else write_trace(call, path, other);                  \
    pthread_mutex_unlock(&lock);                          \
    errno = error;                                        \
    return result

static void get_descriptor_path(int file, char *path) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = 0;
}

int open64(const char *path, int flags, ...) {
    if (!(flags & O_CREAT)) return syscall(SYS_openat, AT_FDCWD, path, flags, 0600);
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    WATCH("create", path, "", syscall(SYS_openat, AT_FDCWD, path, flags, mode));
}

ssize_t write(int file, const void *bytes, size_t length) {
    char path[PATH_MAX];
    if (file == STDOUT_FILENO && !getenv("FAULT_QUIET")) write_trace("print", "", "");
    get_descriptor_path(file, path);
    WATCH("write", path, "", syscall(SYS_write, file, bytes, length));
}

int fsync(int file) {
    char path[PATH_MAX];
    get_descriptor_path(file, path);
    WATCH("sync", path, "", syscall(SYS_fsync, file));
}

int linkat(int from, const char *old, int to, const char *new, int flags) {
    WATCH("link", new, old, syscall(SYS_linkat, from, old, to, new, flags));
}

int rename(const char *old, const char *new) {
    WATCH("rename", new, old, syscall(SYS_renameat2, AT_FDCWD, old, AT_FDCWD, new, 0));
}

int mkdir(const char *path, mode_t mode) {
    WATCH("mkdir", path, "", syscall(SYS_mkdirat, AT_FDCWD, path, mode));
}

int unlink(const char *path) { WATCH("unlink", path, "", syscall(SYS_unlinkat, AT_FDCWD, path, 0)); }

int rmdir(const char *path) {
    WATCH("rmdir", path, "", syscall(SYS_unlinkat, AT_FDCWD, path, AT_REMOVEDIR));
}
