/* The header's promises, one after another. Arguments: a served socket, and a state from Python.
 * The job has ten batches an epoch. It prints the ids after that state, and its own last state. */

#define _POSIX_C_SOURCE 200809L
#include <batchring.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                            \
  if (!(condition)) {                                                                \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, batchring_last_error()); \
    exit(1);                                                                         \
  }
#define SAYS(text) (strstr(batchring_last_error(), text) != NULL)

static void the_abi_is_fixed(void) {
  EXPECT(offsetof(batchring_batch, ends_step) == 24 && offsetof(batchring_batch, step_targets) == 64);
  EXPECT(offsetof(batchring_array, ndim) == 40 && offsetof(batchring_array, device) == 48);
  EXPECT(sizeof(batchring_array) == 56);
  EXPECT(BATCHRING_END_OF_EPOCH == 1 && BATCHRING_TIMEOUT == 2 && BATCHRING_SLOTS_HELD == 3);
  EXPECT(BATCHRING_ERROR == -1 && BATCHRING_DAEMON_LOST == -5 && BATCHRING_FLOAT32 == 2);
}

static void misuse_is_a_status(void) {
  batchring_reader *reader = (batchring_reader *)1;
  const batchring_batch *batch = (const batchring_batch *)1;
  batchring_array array;
  EXPECT(batchring_last_error() != NULL);
  EXPECT(batchring_open(NULL, &reader) == BATCHRING_ERROR && reader == NULL);
  EXPECT(batchring_open("{}", NULL) == BATCHRING_ERROR && SAYS("reader is NULL"));
  EXPECT(batchring_open("{", &reader) == BATCHRING_SETTINGS_ERROR && SAYS("JSON"));
  EXPECT(batchring_open("\xff", &reader) == BATCHRING_SETTINGS_ERROR && SAYS("UTF-8"));
  EXPECT(batchring_open("{\"seqlen\": 1}", &reader) == BATCHRING_SETTINGS_ERROR && SAYS("seq_len"));
  EXPECT(batchring_next(NULL, 0, &batch) == BATCHRING_ERROR && batch == NULL);
  EXPECT(batchring_field(NULL, "labels", &array) == BATCHRING_ERROR);
  EXPECT(batchring_release(NULL, NULL) == BATCHRING_OK);
  batchring_close(NULL);
}

static const batchring_batch *next(batchring_reader *reader) {
  const batchring_batch *batch;
  EXPECT(batchring_next(reader, -1, &batch) == BATCHRING_OK);
  return batch;
}

static void expect_place(batchring_reader *reader, int64_t epoch, int64_t step) {
  const batchring_batch *batch = next(reader);
  EXPECT(batch->epoch == epoch && batch->step == step);
  batchring_release(batch, NULL);
}

static void held_slots_are_reported(batchring_reader *reader) {
  const batchring_batch *first = next(reader), *second = next(reader), *third;
  batchring_array array;
  EXPECT(batchring_next(reader, -1, &third) == BATCHRING_SLOTS_HELD && third == NULL);
  EXPECT(batchring_field(first, "loss_mask", &array) == BATCHRING_SETTINGS_ERROR);
  EXPECT(batchring_field(first, "cu_seqlens", &array) == BATCHRING_OK);
  EXPECT(array.ndim == 1 && array.dtype == BATCHRING_INT32 && array.device == -1);
  EXPECT(((int32_t *)array.data)[array.shape[0] - 1] == 16);
  batchring_release(second, NULL);
  expect_place(reader, 0, 2);
  batchring_release(first, NULL);
}

static void it_moves_about(batchring_reader *reader) {
  const batchring_batch *batch;
  EXPECT(batchring_skip_steps(reader, 6) == BATCHRING_OK);
  expect_place(reader, 0, 9);
  EXPECT(batchring_next(reader, -1, &batch) == BATCHRING_END_OF_EPOCH && batch == NULL);
  expect_place(reader, 1, 0);
  EXPECT(batchring_set_epoch(reader, 5) == BATCHRING_OK);
  expect_place(reader, 5, 0);
  EXPECT(batchring_rewind(reader) == BATCHRING_OK);
  EXPECT(batchring_state_load(reader, "{}") == BATCHRING_STATE_ERROR);
  expect_place(reader, 5, 0);
}

#if BATCHRING_VERSION >= 200
static void ranks_compare_their_terms(const char *socket) {
  const char *settings[] = {
      "{\"micro_batch_size\": 1, \"rank\": 0, \"world_size\": 2}",
      "{\"micro_batch_size\": 1, \"rank\": 1, \"world_size\": 2, \"slots\": 3}",
      "{\"micro_batch_size\": 1, \"rank\": 1, \"world_size\": 2, \"tail\": \"drop\"}"};
  batchring_reader *ranks[3];
  const char *terms[3];
  for (int at = 0; at < 3; at++) {
    EXPECT(batchring_attach(socket, settings[at], &ranks[at]) == BATCHRING_OK);
    EXPECT(batchring_terms(ranks[at], &terms[at]) == BATCHRING_OK);
  }
  EXPECT(batchring_terms_compare(ranks[0], terms[1]) == BATCHRING_OK);
  EXPECT(batchring_terms_compare(ranks[0], terms[2]) == BATCHRING_SETTINGS_ERROR);
  EXPECT(SAYS("rank 1 to this one, rank 0: tail was \"drop\" and is \"pad\"."));
  EXPECT(batchring_terms_compare(ranks[0], "{}") == BATCHRING_SETTINGS_ERROR && SAYS("terms"));
  EXPECT(batchring_terms_compare(ranks[0], NULL) == BATCHRING_ERROR);
  for (int at = 0; at < 3; at++) batchring_close(ranks[at]);
}
#endif

static batchring_status drain(batchring_reader *reader, int64_t timeout_ms) {
  const batchring_batch *batch;
  batchring_status status;
  while ((status = batchring_next(reader, timeout_ms, &batch)) == BATCHRING_OK ||
         status == BATCHRING_END_OF_EPOCH) {
    batchring_release(batch, NULL);
  }
  return status;
}

int main(int argc, char **argv) {
  batchring_reader *reader;
  batchring_array ids;
  const char *json;
  EXPECT(argc == 3);
  the_abi_is_fixed();
  misuse_is_a_status();
#if BATCHRING_VERSION >= 200
  ranks_compare_their_terms(argv[1]);
#endif
  EXPECT(batchring_attach(argv[1], "{\"micro_batch_size\": 1, \"slots\": 2}", &reader) == 0);
  held_slots_are_reported(reader);
  it_moves_about(reader);

  EXPECT(batchring_state_load(reader, argv[2]) == BATCHRING_OK);
  const batchring_batch *kept = next(reader);
  EXPECT(batchring_stats(reader, &json) == BATCHRING_OK);
  int daemon = atoi(strstr(json, "\"daemon_pid\":") + strlen("\"daemon_pid\":"));
  EXPECT(daemon > 1 && kill(daemon, SIGSTOP) == 0);
  EXPECT(drain(reader, 50) == BATCHRING_TIMEOUT);
  kill(daemon, SIGKILL);
  EXPECT(drain(reader, -1) == BATCHRING_DAEMON_LOST);
  EXPECT(batchring_state_save(reader, &json) == BATCHRING_OK);
  puts(json);
  batchring_close(reader);

  EXPECT(batchring_field(kept, "input_ids", &ids) == BATCHRING_OK);
  EXPECT(ids.ndim == 2 && ids.dtype == BATCHRING_INT64 && ids.shape[0] == 1);
  for (int64_t at = 0; at < ids.shape[1]; at++) printf("%d ", (int)((int64_t *)ids.data)[at]);
  batchring_release(kept, NULL);
  return 0;
}
