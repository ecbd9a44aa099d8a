/* Prints each batch of an epoch as its step's weight, and then each token's id, label and weight.
 * Argument: the settings. */

#include <batchring.h>
#include <stdio.h>

int main(int argc, char **argv) {
  batchring_reader *reader;
  const batchring_batch *batch;
  batchring_array ids, labels, weights;
  batchring_status status = argc < 2 ? BATCHRING_ERROR : batchring_open(argv[1], &reader);
  while (!status && !(status = batchring_next(reader, -1, &batch)) &&
         !(status = batchring_field(batch, "input_ids", &ids)) &&
         !(status = batchring_field(batch, "labels", &labels)) &&
         !(status = batchring_field(batch, "loss_mask", &weights))) {
    printf("%.17g", batch->step_weight);
    for (int64_t at = 0; at < ids.shape[0] * ids.shape[1]; at++) {
      printf(" %d %d %.17g", (int)((int64_t *)ids.data)[at], (int)((int64_t *)labels.data)[at],
             ((float *)weights.data)[at]);
    }
    printf("\n");
    batchring_release(batch, NULL);
  }
  if (status != BATCHRING_END_OF_EPOCH) {
    fprintf(stderr, "%s\n", batchring_last_error());
    return 1;
  }
  batchring_close(reader);
  return 0;
}
