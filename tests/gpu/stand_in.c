/* A stand-in for libcuda, for tests alone. It runs the shipped PTX on the CPU, and is stricter than a
 * driver: misuse aborts the process, and leaves a file in $STAND_IN_FINDINGS.
 *
 * - Work on a stream is put off until something waits for it, so memory that is reused early shows.
 * - New device memory is poisoned, cannot be touched from the host, and can go to other processes.
 * - Every access by a kernel or a copy is checked when it runs: range, alignment, device, pinning.
 *
 * It has two devices. $STAND_IN_FAIL lists failures as [daemon/|trainer/]FUNCTION=CODE[@CALLS], where
 * CALLS calls succeed first. In the folder $STAND_IN_TRACE, the files `daemon` and `trainer` get the name
 * of each call. Its other variables are read through `setting`. */

#define _GNU_SOURCE
#include <cuda.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DEVICES = 2, GRANULARITY = 2 << 20, POISON = 0xa5, MAX_PARAMETERS = 8 };

struct place {
  uint32_t thread_x, block_size_x, block_x, block_y, grid_size_x;
};
struct kernel {
  const char *name;
  void (*run)(void **parameters, const struct place *at);
  size_t parameter_bytes[MAX_PARAMETERS];
};
static void *reach(uint64_t address, size_t bytes, size_t alignment);
#include "kernels.c"

/* `start` is the address that callers see, and `shadow` the same memory as the stand-in sees it. */
enum kind { PRIVATE, RESERVED, MAPPED, ACCESSIBLE, REGISTERED, HOST };
struct range {
  struct range *next;
  enum kind kind;
  uint64_t start;
  size_t bytes;
  char *shadow;
  int device;
};

/* A copy if `kernel` is NULL. `staged` is a pageable source, which a driver reads at once. */
struct work {
  struct work *next;
  uint64_t from, to;
  size_t bytes;
  int from_host, to_host;
  void *staged, *parameters[MAX_PARAMETERS];
  const struct kernel *kernel;
  unsigned grid[2], threads;
};

struct CUctx_st { int device, users; };
struct CUstream_st { struct work *first, *last; uint64_t queued, done; int device, is_destroyed, is_capturing; };
struct CUevent_st { CUstream stream; uint64_t mark; int device, refusals; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[DEVICES] = {{0}, {1}};
static struct CUstream_st default_streams[DEVICES] = {{.device = 0}, {.device = 1}};
static __thread CUcontext stack[16];
static __thread int depth;
static __thread CUstreamCaptureMode capture_mode;
static struct range *ranges;
static int visible[DEVICES], visible_count, running_on, started_by;

static void misuse(const char *format, ...) {
  char path[4096];
  snprintf(path, sizeof path, "%s/misuse.%d", getenv("STAND_IN_FINDINGS"), getpid());
  va_list arguments;
  va_start(arguments, format);
  vdprintf(open(path, O_WRONLY | O_CREAT, 0600), format, arguments);
  va_end(arguments);
  abort();
}

#define REQUIRE(condition) if (!(condition)) misuse("%s: %s", __func__, #condition)

static long setting(const char *name, long fallback) {
  return getenv(name) ? atol(getenv(name)) : fallback;
}

static int is_daemon(void) { return strcmp(program_invocation_short_name, "batchring") == 0; }

static void trace(const char *function) {
  char path[4096];
  if (!getenv("STAND_IN_TRACE")) return;
  snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_TRACE"), is_daemon() ? "daemon" : "trainer");
  int fd = open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
  dprintf(fd, "%s\n", function);
  close(fd);
}

static CUresult injected(const char *function, long *calls) {
  const char *role = is_daemon() ? "daemon/" : "trainer/";
  const char *list = getenv("STAND_IN_FAIL") ?: "";
  for (const char *at = list; *at; at += strcspn(at, ","), at += *at == ',') {
    const char *name = strncmp(at, role, strlen(role)) ? at : at + strlen(role);
    long code, good_calls = 0;
    if (strncmp(name, function, strlen(function))) continue;
    if (sscanf(name + strlen(function), "=%ld@%ld", &code, &good_calls) < 1) continue;
    return (*calls)++ < good_calls ? CUDA_SUCCESS : (CUresult)code;
  }
  return CUDA_SUCCESS;
}

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

/* Opens each function. IN_CONTEXT is for those that need a current context. */
#define BEGIN                                                                  \
  if (started_by && started_by != getpid()) misuse("%s after a fork", __func__); \
  __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock);       \
  trace(__func__);                                                             \
  static long calls;                                                           \
  CUresult failure = injected(__func__, &calls);                               \
  if (failure) return failure
#define IN_CONTEXT BEGIN; REQUIRE(depth > 0); __attribute__((unused)) int device = stack[depth - 1]->device

/* ---- Memory ---- */

static struct range *holding(uint64_t address, size_t bytes) {
  for (struct range *it = ranges; it; it = it->next) {
    if (address >= it->start && address + bytes <= it->start + it->bytes) return it;
  }
  return NULL;
}

static int is_pinned(uint64_t address, size_t bytes) {
  struct range *it = holding(address, bytes);
  return it && it->kind >= REGISTERED;
}

static void *reach(uint64_t address, size_t bytes, size_t alignment) {
  struct range *it = holding(address, bytes);
  if (!it || (it->kind != PRIVATE && it->kind != ACCESSIBLE)) misuse("%zu bytes out of range", bytes);
  REQUIRE(it->device == running_on && address % alignment == 0);
  return it->shadow + (address - it->start);
}

static struct range *add_range(enum kind kind, void *start, size_t bytes, int device) {
  REQUIRE(bytes > 0 && start != MAP_FAILED);
  struct range *it = malloc(sizeof *it);
  *it = (struct range){ranges, kind, (uint64_t)start, bytes, NULL, device};
  return ranges = it;
}

static void remove_range(uint64_t start, enum kind kind) {
  struct range **link = &ranges;
  while (*link && (*link)->start != start) link = &(*link)->next;
  REQUIRE(*link && (*link)->kind == kind);
  struct range *it = *link;
  *link = it->next;
  if (it->shadow) munmap(it->shadow, it->bytes);
  if (kind != REGISTERED) munmap((void *)start, it->bytes);
  free(it);
}

static void *reserve(size_t bytes) {
  return mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* A file of poison. Its mode carries the device, which must be known in other processes too. */
static int new_memory(size_t bytes, int device) {
  int fd = memfd_create("stand-in device", MFD_CLOEXEC);
  REQUIRE(fd >= 0 && ftruncate(fd, bytes) == 0 && fchmod(fd, 0600 | device) == 0);
  munmap(memset(mmap(NULL, bytes, PROT_WRITE, MAP_SHARED, fd, 0), POISON, bytes), bytes);
  return fd;
}

static void back(struct range *it, int fd) {
  it->shadow = mmap(NULL, it->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (setting("STAND_IN_VISIBLE", 0)) {
    mmap((void *)it->start, it->bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
  }
}

CUresult cuMemAlloc(CUdeviceptr *start, size_t bytes) {
  IN_CONTEXT;
  int fd = new_memory(bytes, device);
  back(add_range(PRIVATE, reserve(bytes), bytes, device), fd);
  close(fd);
  *start = ranges->start;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **start, size_t bytes, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == 0);
  *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  add_range(HOST, *start, bytes, device);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *start, size_t bytes, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == CU_MEMHOSTREGISTER_PORTABLE && !holding((uint64_t)start, 1));
  REQUIRE(msync(start, bytes, MS_ASYNC) == 0);
  add_range(REGISTERED, start, bytes, device);
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start) {
  IN_CONTEXT;
  REQUIRE(msync(start, 1, MS_ASYNC) == 0);
  remove_range((uint64_t)start, REGISTERED);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr start) { IN_CONTEXT; remove_range(start, PRIVATE); return 0; }
CUresult cuMemFreeHost(void *start) { IN_CONTEXT; remove_range((uint64_t)start, HOST); return 0; }

static int device_at(CUmemLocation location) {
  REQUIRE(location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id < visible_count);
  return visible[location.id];
}

CUresult cuMemGetAllocationGranularity(size_t *unit, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  BEGIN;
  device_at(properties->location);
  *unit = GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  BEGIN;
  REQUIRE(bytes % GRANULARITY == 0 && !flags && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
  REQUIRE(properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  *handle = new_memory(bytes, device_at(properties->location));
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  BEGIN;
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
  REQUIRE((*(int *)fd = dup(handle)) >= 0);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd,
                                        CUmemAllocationHandleType type) {
  BEGIN;
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && (uintptr_t)fd < 1 << 20);
  REQUIRE((int)(*handle = dup((uintptr_t)fd)) >= 0);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  BEGIN;
  REQUIRE(close(handle) == 0);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  BEGIN;
  REQUIRE(bytes % GRANULARITY == 0 && !flags);
  *start = add_range(RESERVED, reserve(bytes), bytes, -1)->start;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  BEGIN;
  struct range *it = holding(start, bytes);
  struct stat file;
  REQUIRE(it && it->kind == RESERVED && it->bytes == bytes && !offset && !flags);
  REQUIRE(fstat(handle, &file) == 0 && (size_t)file.st_size == bytes);
  it->kind = MAPPED, it->device = file.st_mode & 7;
  back(it, handle);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc *access, size_t count) {
  BEGIN;
  struct range *it = holding(start, bytes);
  REQUIRE(it && it->kind == MAPPED && count == 1 && device_at(access->location) == it->device);
  REQUIRE(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  it->kind = ACCESSIBLE;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  BEGIN;
  struct range *it = holding(start, bytes);
  REQUIRE(it && (it->kind == MAPPED || it->kind == ACCESSIBLE) && it->bytes == bytes);
  it->kind = RESERVED;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) { BEGIN; remove_range(start, RESERVED); return 0; }

#include "stand_in_streams.c"

/* ---- Devices and contexts ---- */

CUresult cuInit(unsigned flags) {
  BEGIN;
  if (!started_by) {
    for (const char *at = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1"; *at && *at != '-'; at++) {
      if (*at != ',') visible[visible_count++] = *at - '0';
    }
  }
  started_by = getpid();
  return visible_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int *version) { *version = setting("STAND_IN_VERSION", 12080); return 0; }
CUresult cuDeviceGetCount(int *count) { BEGIN; REQUIRE(started_by); *count = visible_count; return 0; }
CUresult cuDeviceGet(CUdevice *handle, int n) { BEGIN; REQUIRE(n < visible_count); *handle = n; return 0; }
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice n) { memset(uuid, 0xa0 + visible[n], 16); return 0; }
CUresult cuDeviceGetName(char *name, int room, CUdevice n) { snprintf(name, room, "Stand-in"); return 0; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice n) { *bytes = setting("STAND_IN_MEMORY", 1l << 32); return 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice n) {
  REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
  *value = setting("STAND_IN_MODE", CU_COMPUTEMODE_DEFAULT);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice n) {
  BEGIN;
  REQUIRE(started_by && n < visible_count);
  *context = &contexts[visible[n]];
  (*context)->users++;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice n) {
  BEGIN;
  for (struct range *it = ranges; it; it = it->next) REQUIRE(it->device != visible[n]);
  REQUIRE(contexts[visible[n]].users-- > 0);
  fputs("the stand-in's context was released\n", stderr);
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  trace(__func__);
  CUstreamCaptureMode before = capture_mode;
  capture_mode = *mode, *mode = before;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) { BEGIN; REQUIRE(context->users > 0); stack[depth++] = context; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { IN_CONTEXT; *context = stack[--depth]; return 0; }

CUresult cuCtxGetDevice(CUdevice *n) {
  BEGIN;
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  for (*n = 0; visible[*n] != stack[depth - 1]->device;) ++*n;
  return CUDA_SUCCESS;
}

/* For torch's is_pinned(). */
int stand_in_is_pinned(uint64_t address) { BEGIN; return is_pinned(address, 1); }
