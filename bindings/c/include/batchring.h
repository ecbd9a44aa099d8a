/* batchring: packed training batches from a loader daemon, read in place.
 *
 * Use a reader from one thread at a time. A batch may be used and released on any thread.
 * Every function that returns a status leaves a message in batchring_last_error() when the
 * status is not BATCHRING_OK. Later versions may add statuses, types, and members at the end
 * of batchring_batch. The library's symbols that are not declared here are private.
 *
 * Generated from bindings/c/src; `UPDATE_HEADER=1 cargo test -p batchring-c` rewrites it. */

#ifndef BATCHRING_H
#define BATCHRING_H

#include <stdint.h>

// This header's release, as major * 10000 + minor * 100 + patch. Release 0.1.0 has no such macro.
#define BATCHRING_VERSION 300

// The outcome of a call. Positive statuses are part of normal reading; negative ones are errors.
typedef enum batchring_status {
  BATCHRING_OK = 0,
  // The epoch is over. The next call begins the next one.
  BATCHRING_END_OF_EPOCH = 1,
  // The call's time-out or `timeout_s` passed. Nothing is lost; call again.
  BATCHRING_TIMEOUT = 2,
  // The caller holds every slot of the ring. Release a batch, and call again.
  BATCHRING_SLOTS_HELD = 3,
  // The system refused a resource, the API was misused, or batchring has a bug.
  BATCHRING_ERROR = -1,
  // A setting is unknown or impossible, or the tokenizer will not load.
  BATCHRING_SETTINGS_ERROR = -2,
  // A data file is missing, unreadable or changed, or holds a bad record.
  BATCHRING_DATA_ERROR = -3,
  // A saved state is damaged or belongs to another stream.
  BATCHRING_STATE_ERROR = -4,
  // The daemon cannot be started or reached, or has gone.
  BATCHRING_DAEMON_LOST = -5,
  // A GPU was asked for and cannot be used.
  BATCHRING_GPU_ERROR = -6,
  // A server or the network stayed out of service. Resume from the state when it is back.
  BATCHRING_NETWORK_ERROR = -7,
} batchring_status;

// The type of a field's elements.
typedef enum batchring_dtype {
  BATCHRING_INT32 = 0,
  BATCHRING_INT64 = 1,
  BATCHRING_FLOAT32 = 2,
  // One byte, 0 or 1.
  BATCHRING_BOOL = 3,
  BATCHRING_FLOAT16 = 4,
  BATCHRING_BFLOAT16 = 5,
  BATCHRING_FLOAT64 = 6,
} batchring_dtype;

// One attached client. Close it with batchring_close().
typedef struct batchring_reader batchring_reader;

// A batch's position and counts. The library allocates it; pass the same pointer to
// batchring_field() and batchring_release().
typedef struct batchring_batch {
  int64_t epoch;
  // The optimizer step, from 0 in each epoch; under `repeat` it keeps counting.
  int64_t step;
  // This batch's number in its step.
  int64_t micro_step;
  // 1 for a step's last batch, else 0.
  int64_t ends_step;
  // The longest segment, padding included.
  int64_t max_seqlen;
  // Rows that are not filler. They come first.
  int64_t num_rows;
  // Tokens that are not padding.
  int64_t num_tokens;
  // Tokens to predict in this batch.
  int64_t num_targets;
  // Tokens to predict in the whole step, over all ranks.
  int64_t step_targets;
  // The sum of `loss_mask` in the whole step, over all ranks.
  double step_weight;
  // 1 if the step's `loss_mask` may hold other values than 0 and 1, else 0.
  int64_t is_weighted;
  // Preference pairs in the whole step, over all ranks.
  int64_t step_pairs;
} batchring_batch;

// One field of a batch: a dense array in row-major order.
typedef struct batchring_array {
  // The caller may read and write it until it releases the batch.
  void *data;
  // The sizes of the first `ndim` dimensions; the others are 1.
  int64_t shape[4];
  int32_t ndim;
  enum batchring_dtype dtype;
  // The CUDA device that `data` is on, or -1 for host memory.
  int32_t device;
} batchring_array;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Finds the field `name`, such as "input_ids", which must be among the reader's `fields`
// or in the job's `carry`.
// The block mask has eight arrays, with names such as "block_mask.kv_indices".
enum batchring_status batchring_field(const struct batchring_batch *batch,
                                      const char *name,
                                      struct batchring_array *array);

// Frees a batch and its slot. Release each batch once, in any order, before or after
// batchring_close(); until then it stays unchanged, even if the daemon dies. NULL is ignored.
//
// `stream` is the CUDA stream that last used the batch, or NULL for the default stream. The call
// does not wait: a pinned or device slot is reused once that stream has passed this point. Only
// the last batch that outlives a seek, a restart or batchring_close() waits for its streams.
enum batchring_status batchring_release(const struct batchring_batch *batch, void *stream);

// Starts the job's daemon or joins the one that runs, and waits until its tokenizer is loaded.
// `settings` is a JSON object of job and reader settings, in which "job_file" may name a TOML file
// of more. On failure `*reader` is NULL.
enum batchring_status batchring_open(const char *settings, struct batchring_reader **reader);

// Joins a daemon started with `batchring serve`. `socket` is its path or "@name", and `settings`
// a JSON object of reader settings. On failure `*reader` is NULL.
enum batchring_status batchring_attach(const char *socket,
                                       const char *settings,
                                       struct batchring_reader **reader);

// Takes the next batch, sleeping for at most `timeout_ms`, or without limit if that is negative.
// Signals do not end the wait. `*batch` is NULL unless the status is BATCHRING_OK.
enum batchring_status batchring_next(struct batchring_reader *reader,
                                     int64_t timeout_ms,
                                     const struct batchring_batch **batch);

// Names the CUDA stream that the next batches will be used on; NULL is the default stream. They are
// then ready in that stream's order, and batchring_next() waits for the GPU only after a seek or
// a restart. Without this call a batch is ready for any stream. Keep the stream until the batches
// are released.
enum batchring_status batchring_set_stream(struct batchring_reader *reader, void *stream);

// The state after the last batch returned, as JSON. It works even if the daemon has died.
// The text is valid until the next call on this reader.
enum batchring_status batchring_state_save(struct batchring_reader *reader, const char **json);

// Goes on from a state saved here or in Python. A state that is refused changes nothing.
enum batchring_status batchring_state_load(struct batchring_reader *reader, const char *json);

// As batchring_state_load(), but the state may be of a job with other weights, sources or seq_len.
// Each source goes on where it was, and no token is lost or repeated.
enum batchring_status batchring_state_replan(struct batchring_reader *reader, const char *json);

// Goes to the start of `epoch`, unless the reader is inside it.
enum batchring_status batchring_set_epoch(struct batchring_reader *reader, uint64_t epoch);

// Goes to the start of this epoch.
enum batchring_status batchring_rewind(struct batchring_reader *reader);

// Passes over `steps` optimizer steps, counting one that is begun. It stops at an epoch's end.
enum batchring_status batchring_skip_steps(struct batchring_reader *reader, uint64_t steps);

// The reader's counters, `vocab_size`, `pad_id` and the job's `warnings`, as JSON.
// The text is valid until the next call on this reader.
enum batchring_status batchring_stats(struct batchring_reader *reader, const char **json);

// The reader's terms, as JSON: the data, tokenizer, settings and position that all ranks must share.
// Send them to the other ranks, for batchring_terms_compare().
// The text is valid until the next call on this reader.
enum batchring_status batchring_terms(struct batchring_reader *reader,
                                      const char **json);

// Compares another rank's terms with this reader's. If they differ, the status is
// BATCHRING_SETTINGS_ERROR, and batchring_last_error() says in what. It needs no daemon.
enum batchring_status batchring_terms_compare(struct batchring_reader *reader, const char *json);

// Leaves the daemon and frees the reader. Batches that are held stay valid. NULL is ignored.
void batchring_close(struct batchring_reader *reader);

// One line on this thread's last status other than BATCHRING_OK, in UTF-8. Never NULL.
// It is valid until the thread's next call into the library.
const char *batchring_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BATCHRING_H */
