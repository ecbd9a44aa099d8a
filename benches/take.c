/* A C trainer's CPU for a batch, in microseconds: over an epoch, and for batches that are waiting.
 * Each is taken, its three fields are found, and it is released.
 * Usage: take SETTINGS-AS-JSON [once], where `once` only reads an epoch and prints its statistics. */

#define _POSIX_C_SOURCE 200809L
#include <batchring.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* Of a ring of 64 slots. Under half, so that no release wakes the daemon. */
enum { WAITING = 24, ROUNDS = 51 };

static double microseconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void check(batchring_status status) {
  if (status != BATCHRING_OK) {
    fprintf(stderr, "error: %s\n", batchring_last_error());
    exit(1);
  }
}

/* Returns 0 at the epoch's end. */
static int take(batchring_reader *reader) {
  static const char *const names[] = {"input_ids", "labels", "position_ids"};
  const batchring_batch *batch;
  batchring_status status = batchring_next(reader, -1, &batch);
  if (status == BATCHRING_END_OF_EPOCH) return 0;
  check(status);
  for (int at = 0; at < 3; at++) {
    batchring_array array;
    check(batchring_field(batch, names[at], &array));
  }
  check(batchring_release(batch, NULL));
  return 1;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
  batchring_reader *reader;
  check(batchring_open(argc >= 2 ? argv[1] : "{}", &reader));

  double batches = 0, started = microseconds(CLOCK_PROCESS_CPUTIME_ID);
  while (take(reader)) batches++;
  double whole = (microseconds(CLOCK_PROCESS_CPUTIME_ID) - started) / batches, waiting[ROUNDS];
  if (argc == 3) {
    const char *stats;
    check(batchring_stats(reader, &stats));
    puts(stats);
    batchring_close(reader);
    return 0;
  }

  for (int round = 0; round < ROUNDS; round++) {
    /* Draining half of the ring has the daemon fill it again. */
    for (int at = 0; at < WAITING; at++) take(reader);
    for (started = microseconds(CLOCK_MONOTONIC); microseconds(CLOCK_MONOTONIC) - started < 3e4;) {
    }
    started = microseconds(CLOCK_MONOTONIC);
    for (int at = 0; at < WAITING; at++) take(reader);
    waiting[round] = (microseconds(CLOCK_MONOTONIC) - started) / WAITING;
  }
  qsort(waiting, ROUNDS, sizeof *waiting, ascending);
  printf("%f %f\n", whole, waiting[ROUNDS / 2]);
  batchring_close(reader);
  return 0;
}
