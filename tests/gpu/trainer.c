/* A CUDA trainer whose "training" copies each array aside, on a stream that nobody waits for until
 * the epoch is over. It then writes the copies to a file, end to end, and prints the statistics.
 *
 *   trainer FILE SETTINGS WAY ARRAY...
 *
 * WAY has letters: s names the stream to the reader; e releases as if no stream had used the batch;
 * r seeks in mid-epoch; k kills the daemon while batches are held; h lets the stream take
 * hours, by this process's clock, over the first two batches. */

#define _GNU_SOURCE
#include <batchring.h>
#include <cuda.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { ROOM = 48 << 20 };

static CUstream stream;
static CUdeviceptr copies;
static size_t copied;

static int hours_left, hours_passed;

/* While hours are left, one passes at each look at the clock. After the last, the stream goes on. */
int clock_gettime(clockid_t clock, struct timespec *now) {
  if (hours_left > 0) {
    hours_passed++;
    if (--hours_left == 0) unsetenv("STAND_IN_REFUSALS");
  }
  int status = syscall(SYS_clock_gettime, clock, now);
  now->tv_sec += 3600 * hours_passed;
  return status;
}

static void check(batchring_status status) {
  if (status != BATCHRING_OK) {
    fprintf(stderr, "status %d: %s\n", status, batchring_last_error());
    exit(1);
  }
}

static void train_on(const batchring_batch *batch, char **names) {
  static const size_t element_bytes[] = {4, 8, 4, 1, 2, 2, 8};
  for (batchring_array array; *names; names++) {
    check(batchring_field(batch, *names, &array));
    size_t bytes = element_bytes[array.dtype];
    for (int dim = 0; dim < array.ndim; dim++) bytes *= array.shape[dim];
    if (array.device < 0) cuMemcpyHtoDAsync(copies + copied, array.data, bytes, stream);
    else cuMemcpyDtoDAsync(copies + copied, (CUdeviceptr)array.data, bytes, stream);
    copied += bytes;
  }
}

static void kill_daemon(batchring_reader *reader) {
  const char *stats;
  const batchring_batch *batch;
  check(batchring_stats(reader, &stats));
  kill(atoi(strstr(stats, "\"daemon_pid\":") + strlen("\"daemon_pid\":")), SIGKILL);
  while (batchring_next(reader, -1, &batch) == BATCHRING_OK) batchring_release(batch, NULL);
}

/* Goes to another epoch and back, which takes a new ring. */
static void seek_back(batchring_reader *reader) {
  const char *state;
  check(batchring_state_save(reader, &state));
  char *kept = strdup(state);
  check(batchring_set_epoch(reader, 9));
  check(batchring_state_load(reader, kept));
  free(kept);
}

int main(int argc, char **argv) {
  const char *way = argv[3], *stats;
  CUcontext context, after;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, getenv("TRAINER_GPU") ? atoi(getenv("TRAINER_GPU")) : 0);
  cuCtxPushCurrent(context);
  cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
  cuMemAlloc(&copies, ROOM);

  batchring_reader *reader;
  const batchring_batch *batch;
  batchring_status status;
  check(batchring_open(argv[2], &reader));
  if (strchr(way, 's')) check(batchring_set_stream(reader, stream));
  if (strchr(way, 'h')) setenv("STAND_IN_REFUSALS", "1000000000", 1);
  while ((status = batchring_next(reader, -1, &batch)) == BATCHRING_OK) {
    if (strchr(way, 'r') && batch->step == 2) seek_back(reader);
    if (strchr(way, 'k') && batch->step == 2) break;
    if (strchr(way, 'h') && batch->step == 1) hours_left = 100;
    train_on(batch, argv + 4);
    check(batchring_release(batch, strchr(way, 'e') ? NULL : stream));
  }
  if (status < 0) fprintf(stderr, "status %d: %s\n", status, batchring_last_error());
  if (status == BATCHRING_OK) kill_daemon(reader);
  if (strchr(way, 'e')) cuStreamSynchronize(stream);
  check(batchring_stats(reader, &stats));
  puts(stats);
  batchring_close(reader);
  if (status == BATCHRING_OK) {
    train_on(batch, argv + 4);
    check(batchring_release(batch, stream));
  }

  void *host = malloc(copied + 1);
  FILE *file = fopen(argv[1], "w");
  cuMemcpyDtoHAsync(host, copies, copied, stream);
  fwrite(host, 1, copied, file);
  cuCtxPopCurrent(&after);
  return fclose(file) || after != context;
}
