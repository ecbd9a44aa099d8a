/* Preloaded into a daemon, to stand in for a host that refuses or breaks something. */

#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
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
/* Reads at a place in a data file go wrong, as with a fault in a worker. */
ssize_t pread64(int fd, void *buffer, size_t count, off_t offset) {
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
