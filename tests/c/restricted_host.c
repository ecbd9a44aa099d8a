/* Preloaded into a daemon, to stand in for a host that refuses or breaks something. */

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef WITHOUT_MEMFD
int memfd_create(const char *name, unsigned flags) {
  errno = ENOSYS;
  return -1;
}
#endif

#ifdef WITHOUT_DESCRIPTORS
ssize_t sendmsg(int socket, const struct msghdr *message, int flags) {
  if (message->msg_controllen > 0) {
    errno = EPERM;
    return -1;
  }
  return syscall(SYS_sendmsg, socket, message, flags);
}
#endif

#if defined(DIE_AT) || defined(OVERREAD_AT)
/* Reads at a place in a data file go wrong, as with a fault in a worker. The samples that a start takes
 * are spared. */
ssize_t pread64(int fd, void *buffer, size_t count, off_t offset) {
  if (count <= 1024) return syscall(SYS_pread64, fd, buffer, count, offset);
#ifdef DIE_AT
  if (offset >= DIE_AT && write(2, "the planted last words\n", 23)) raise(SIGKILL);
#else
  if (offset >= OVERREAD_AT) return count + 1;
#endif
  return syscall(SYS_pread64, fd, buffer, count, offset);
}
#endif

#ifdef DIE_BEFORE_RING
/* The ring is made, and the daemon dies before any reader hears of it. */
int posix_fallocate(int fd, off_t offset, off_t bytes) { return raise(SIGKILL); }
#endif

#ifdef REFUSED_SIZES
/* Allocations fail if this condition on their `bytes` holds. */
void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t each);
void *__libc_realloc(void *memory, size_t bytes);
void *__libc_memalign(size_t alignment, size_t bytes);
static int refuses(size_t bytes) { return (REFUSED_SIZES) && (errno = ENOMEM); }
void *malloc(size_t bytes) { return refuses(bytes) ? NULL : __libc_malloc(bytes); }
void *calloc(size_t count, size_t each) {
  return refuses(count * each) ? NULL : __libc_calloc(count, each);
}
void *realloc(void *memory, size_t bytes) {
  return refuses(bytes) ? NULL : __libc_realloc(memory, bytes);
}
int posix_memalign(void **memory, size_t alignment, size_t bytes) {
  return !refuses(bytes) && (*memory = __libc_memalign(alignment, bytes)) ? 0 : ENOMEM;
}
#endif

#ifdef UNREACHABLE
/* Paths that hold this text are on a disk that has failed. */
int statx(int folder, const char *path, int flags, unsigned mask, void *status) {
  if (path && strstr(path, UNREACHABLE)) {
    errno = EIO;
    return -1;
  }
  return syscall(SYS_statx, folder, path, flags, mask, status);
}
#endif

#ifdef STALL_WHILE
/* No folder can be listed for as long as this file exists. */
DIR *opendir(const char *path) {
  while (access(STALL_WHILE, F_OK) == 0) usleep(10000);
  return fdopendir(syscall(SYS_openat, -100, path, 0));
}
#endif
