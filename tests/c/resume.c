/* Prints the ids of the batch that follows a state.
 * Arguments: the settings; the state, unless they hold it; and any third one to replan. */

#include <batchring.h>
#include <stdio.h>

int main(int argc, char **argv) {
  batchring_reader *reader;
  const batchring_batch *batch;
  batchring_array ids;
  if (argc < 2 || batchring_open(argv[1], &reader) ||
      (argc > 2 && (argc > 3 ? batchring_state_replan : batchring_state_load)(reader, argv[2])) ||
      batchring_next(reader, -1, &batch) || batchring_field(batch, "input_ids", &ids)) {
    fprintf(stderr, "%s\n", batchring_last_error());
    return 1;
  }
  for (int64_t at = 0; at < ids.shape[0] * ids.shape[1]; at++) {
    printf("%d ", (int)((int64_t *)ids.data)[at]);
  }
  batchring_release(batch, NULL);
  batchring_close(reader);
  return 0;
}
