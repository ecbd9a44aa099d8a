/* Trains a byte-level bigram model by counting, and prints its loss on each epoch.
 *
 *   cc examples/train.c $(python -m batchring --c-flags) -lm -o train
 *   ./train '{"data": "data.jsonl", "tokenizer": "builtin", "seq_len": 256, "micro_batch_size": 8}'
 */

#include <batchring.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Ids of a larger vocabulary share buckets. */
enum { BUCKETS = 257, EPOCHS = 2, IGNORED = -100 };

static double pairs[BUCKETS][BUCKETS], seen[BUCKETS];

static void check(batchring_status status) {
  if (status != BATCHRING_OK) {
    fprintf(stderr, "error: %s\n", batchring_last_error());
    exit(1);
  }
}

/* Predicts each label from the token before it, then learns it. Returns the summed loss. */
static double train_on(const batchring_batch *batch) {
  batchring_array input_ids, labels;
  check(batchring_field(batch, "input_ids", &input_ids));
  check(batchring_field(batch, "labels", &labels));

  /* These point into the daemon's ring. A segment's first label is IGNORED, so no pair
   * crosses from one document or row to the next. */
  const int64_t *inputs = (const int64_t *)input_ids.data;
  const int64_t *targets = (const int64_t *)labels.data;
  double loss = 0;
  for (int64_t at = 1; at < labels.shape[0] * labels.shape[1]; at++) {
    if (targets[at] == IGNORED) continue;
    int64_t before = inputs[at - 1] % BUCKETS, next = targets[at] % BUCKETS;
    loss -= log((pairs[before][next] + 1) / (seen[before] + BUCKETS));
    pairs[before][next] += 1;
    seen[before] += 1;
  }
  return loss;
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s SETTINGS-AS-JSON\n", argv[0]);
    return 2;
  }
  batchring_reader *reader;
  check(batchring_open(argv[1], &reader));

  for (int epoch = 0; epoch < EPOCHS; epoch++) {
    double loss = 0;
    long long targets = 0;
    const batchring_batch *batch;
    batchring_status status;
    while ((status = batchring_next(reader, -1, &batch)) != BATCHRING_END_OF_EPOCH) {
      check(status);
      loss += train_on(batch);
      targets += batch->num_targets;
      check(batchring_release(batch, NULL));
    }
    printf("epoch %d: %lld targets, loss %.4f\n", epoch, targets, loss / (double)targets);
  }

  const char *state;
  check(batchring_state_save(reader, &state));
  printf("state: %s\n", state);
  batchring_close(reader);
  return 0;
}
