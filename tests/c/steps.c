/* Prints each batch of an epoch as its step and its rows' first ids.
 * Arguments: the settings; and the number of steps to skip. */

#include <batchring.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  batchring_reader *reader;
  const batchring_batch *batch;
  batchring_array ids;
  batchring_status status = argc < 3 ? BATCHRING_ERROR : batchring_open(argv[1], &reader);
  if (!status) status = batchring_skip_steps(reader, strtoull(argv[2], NULL, 10));
  while (!status && !(status = batchring_next(reader, -1, &batch)) &&
         !(status = batchring_field(batch, "input_ids", &ids))) {
    printf("%d", (int)batch->step);
    for (int64_t row = 0; row < (int64_t)batch->num_rows; row++) {
      printf(" %d", (int)((int64_t *)ids.data)[row * ids.shape[1]]);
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
