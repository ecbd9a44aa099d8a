// A compact batch to its fields. src/batch holds the CPU twin, which writes the same bytes.
//
// The kernels use integers and grid strides alone: no shared memory, barriers or warp operations.
// That lets the tests execute the PTX thread by thread without a GPU. Run kernels/build.py after
// any change.

typedef unsigned u32;
typedef unsigned long long u64;

// Offsets count tokens over the flattened rows, which stay below 2^31. Outputs can be far larger.
struct Batch {
  const u32 *ids;      // rows x width; if is_masked, then as many originals of the targets
  const u32 *bounds;   // segments + 1: they tile the rows; then the pairs, which end at `tags`
  const u32 *tags;     // a segment's number in its row, times 2, plus 1 if it is padding;
                       // then, if source_ids is asked for, each segment's source; then the
                       // columns that are asked for, the first last: two words for each segment
  const u32 *targets;  // the start and the end of each run of tokens to predict; then, if loss_mask
                       // is asked for, the number of changes of the weight, their tokens and their bits
  u32 rows, width, segments, runs;
  u32 cp_rank, cp_size;
  u32 window;  // a query sees this many keys at most on a side, itself included
  int ignore_index;
  u32 is_masked;  // then a query sees both sides, and the target of a position is its own label
  u32 unused;
};

// The order of `Outputs`. The eight tables follow BLOCK_TABLES in src/batch/field.rs. The columns are
// document_ids and the carried values.
enum Array : u32 {
  INPUT_IDS, LABELS, POSITION_IDS, CU_SEQLENS, SHIFT_LABELS, LOSS_MASK, ATTENTION_MASK, SEGMENT_IDS,
  SOURCE_IDS, PAIRS, FIRST_TABLE, FIRST_COLUMN = FIRST_TABLE + 8, ARRAYS = FIRST_COLUMN + 9,
};
// The bits of a table's number.
enum : u32 { INDICES = 1, FULL = 2, BACKWARD = 4 };

// Each is null, or aligned to 16 bytes.
struct Outputs {
  u32 *array[ARRAYS];
};

// One array of one batch of a burst.
struct Task {
  Batch batch;
  u32 *out;  // aligned to 16 bytes
  u32 array, unused;
};

enum : int { FLOAT_ONE = 0x3f800000 };
enum : u32 { BLOCK = 128 };

#define DEVICE static __device__ __forceinline__

// How many of the ascending `values` are at most `limit`.
DEVICE u32 count_up_to(const u32 *values, u32 count, u32 limit) {
  u32 low = 0;
  while (low < count) {
    u32 middle = low + (count - low) / 2;
    if (values[middle] <= limit) low = middle + 1;
    else count = middle;
  }
  return low;
}

DEVICE u32 segment_of(const Batch &batch, u32 token) {
  return count_up_to(batch.bounds + 1, batch.segments, token);
}

DEVICE bool is_target(const Batch &batch, u32 token) {
  return count_up_to(batch.targets, 2 * batch.runs, token) % 2;
}

// The bits of the weight of a target.
DEVICE u32 weight_at(const Batch &batch, u32 token) {
  const u32 *tail = batch.targets + 2 * batch.runs;
  u32 before = count_up_to(tail + 1, tail[0], token);
  return before ? tail[tail[0] + before] : FLOAT_ONE;
}

// The first token of its segment that lies within the window of `token`.
DEVICE u32 reach_begin(const Batch &batch, u32 token) {
  return token - min(token - batch.bounds[segment_of(batch, token)], batch.window - 1);
}

// One past the last such token.
DEVICE u32 reach_end(const Batch &batch, u32 token) {
  return token + min(batch.bounds[segment_of(batch, token) + 1] - token, batch.window);
}

// The token at `index` of this context-parallel rank's share.
DEVICE u32 token_at(const Batch &batch, u32 index) {
  if (batch.cp_size == 1) return index;
  u32 size = batch.width / (2 * batch.cp_size), mine = index / size;
  u32 chunk = mine % 2 ? 2 * batch.cp_size - 1 - batch.cp_rank : batch.cp_rank;
  return mine / 2 * batch.width + chunk * size + index % size;
}

DEVICE int token_element(const Batch &batch, u32 array, u32 index) {
  u32 token = token_at(batch, index);
  if (array == INPUT_IDS) return batch.ids[token];
  if (array == LABELS || array == SHIFT_LABELS || array == LOSS_MASK) {
    token += array != LABELS && !batch.is_masked;
    if (array == LOSS_MASK) return is_target(batch, token) ? weight_at(batch, token) : 0;
    const u32 *labels = batch.ids + batch.is_masked * batch.rows * batch.width;
    return is_target(batch, token) ? (int)labels[token] : batch.ignore_index;
  }
  u32 segment = segment_of(batch, token);
  if (array == POSITION_IDS) return token - batch.bounds[segment];
  if (array == SOURCE_IDS) return batch.tags[batch.segments + segment];
  return array == SEGMENT_IDS ? batch.tags[segment] / 2 : 1 - batch.tags[segment] % 2;
}

// The blocks that one block meets are a run, and those that it meets in full are a run inside it.
struct Met {
  u32 begin, end, full_begin, full, partial;
};

// `line` counts blocks over the flattened rows.
DEVICE Met blocks_met(const Batch &batch, u32 table, u32 blocks, u32 line) {
  u32 block = line % blocks, row = line / blocks * batch.width;
  u32 first = row + block * BLOCK, last = min(first + BLOCK, row + batch.width) - 1;

  bool looks_back = batch.is_masked || !(table & BACKWARD), looks_ahead = batch.is_masked || table & BACKWARD;
  u32 begin = block, end = block + 1, full_begin = block + 1, full_end = block;
  if (looks_back) {
    begin = (reach_begin(batch, first) - row) / BLOCK;
    full_begin = (reach_begin(batch, last) - row + BLOCK - 1) / BLOCK;
  }
  if (looks_ahead) {
    end = (reach_end(batch, last) - 1 - row) / BLOCK + 1;
    full_end = (reach_end(batch, first) - row) / BLOCK;
  }
  // A block that the row's end cuts short is never full.
  if (last - first < BLOCK - 1 || full_begin >= full_end) full_begin = full_end = block;
  u32 full = full_end - full_begin;
  return {begin, end, full_begin, full, end - begin - full};
}

// A line of indices lists the blocks of its kind, then the others, both ascending, as torch does.
DEVICE u32 block_at(const Met &met, u32 table, u32 at) {
  auto [begin, end, full_begin, full, partial] = met;
  if (table & FULL) {
    if (at < full) return full_begin + at;
    return at - full < full_begin ? at - full : at;
  }
  if (at < partial) return begin + at < full_begin ? begin + at : begin + at + full;
  at -= partial;
  if (at < begin) return at;
  return at - begin < full ? full_begin + at - begin : end + at - begin - full;
}

DEVICE int table_element(const Batch &batch, u32 table, u32 blocks, u64 index) {
  u32 line = table & INDICES ? index / blocks : index;
  Met met = blocks_met(batch, table, blocks, line);
  if (!(table & INDICES)) return table & FULL ? met.full : met.partial;
  return block_at(met, table, index - (u64)line * blocks);
}

// Any array but the dense mask. Neighbouring threads store neighbouring 16 bytes of it.
DEVICE void expand_array(const Batch &batch, u32 array, u32 *out) {
  u32 blocks = (batch.width + BLOCK - 1) / BLOCK, table = array - FIRST_TABLE;
  bool is_wide = array <= POSITION_IDS || array == SHIFT_LABELS || array == ATTENTION_MASK;
  u64 words = (u64)(batch.rows * batch.width / batch.cp_size) << is_wide;
  bool is_table = array >= FIRST_TABLE && array < FIRST_COLUMN, is_column = array >= FIRST_COLUMN;
  if (array == CU_SEQLENS) words = batch.segments + 1;
  if (is_column) words = 2ull * batch.segments;
  const u32 *column = batch.targets - (array - FIRST_COLUMN + 1) * words;
  if (array == PAIRS) column = batch.bounds + batch.segments + 1, words = batch.tags - column;
  if (is_table) words = (u64)(batch.rows * blocks) * (table & INDICES ? blocks : 1);

  u64 stride = 4ull * gridDim.x * blockDim.x;
  for (u64 first = 4 * ((u64)blockIdx.x * blockDim.x + threadIdx.x); first < words; first += stride) {
    bool is_whole = first + 4 <= words;
    uint4 vector = {0, 0, 0, 0};
#pragma unroll 1
    for (u64 at = first; at < min(first + 4, words); at++) {
      int word = is_wide && at % 2   ? (int)vector.w >> 31
                 : array == CU_SEQLENS  ? batch.bounds[at]
                 : is_column || array == PAIRS ? column[at]
                 : is_table             ? table_element(batch, table, blocks, at)
                                        : token_element(batch, array, at >> is_wide);
      vector = {vector.y, vector.z, vector.w, (u32)word};
      if (!is_whole) out[at] = word;
    }
    if (is_whole) *(uint4 *)(out + first) = vector;
  }
}

// Everything but the dense mask, in one launch: blockIdx.y picks the array.
extern "C" __global__ void expand_arrays(Batch batch, Outputs outputs) {
  u32 array = blockIdx.y, *out = nullptr;
  // Indexing a parameter by a variable would copy it to local memory.
#pragma unroll
  for (u32 each = 0; each < ARRAYS; each++) out = each == array ? outputs.array[each] : out;
  if (out) expand_array(batch, array, out);
}

// The compiler takes a parameter to point at global memory, but not a pointer that was loaded.
template <class T> DEVICE T *global(T *pointer) {
  return (T *)__cvta_global_to_generic((u64)pointer);
}

// The same for many batches: blockIdx.y picks the task.
extern "C" __global__ void expand_burst(const Task *tasks) {
  Task task = tasks[blockIdx.y];
  Batch &batch = task.batch;
  batch.ids = global(batch.ids), batch.bounds = global(batch.bounds);
  batch.tags = global(batch.tags), batch.targets = global(batch.targets);
  expand_array(batch, task.array, global(task.out));
}

// The bits of the word at byte `at` that lie before byte `limit`.
DEVICE u32 bits_before(int limit, int at) {
  return (u32)((1ull << 8 * min(max(limit - at, 0), 4)) - 1);
}

// A warp writes one query's line, 512 contiguous bytes at a time. It works in bytes, so that one
// kernel serves every type: `seen` and `hidden` are an element's bits, repeated to fill a word.
extern "C" __global__ void dense_mask(Batch batch, unsigned char *out, u32 element_bytes, u32 seen,
                                      u32 hidden) {
  u32 warps = gridDim.x * (blockDim.x / 32), tokens = batch.rows * batch.width;
  for (u32 query = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; query < tokens; query += warps) {
    u64 offset = (u64)query * batch.width * element_bytes;
    // Lines of any width start anywhere, so bytes count from the aligned address before the line.
    unsigned char *line = out + (offset & ~15ull);
    u32 row = query - query % batch.width;
    int begin = offset % 16, end = begin + batch.width * element_bytes;
    int seen_begin = begin + (reach_begin(batch, query) - row) * element_bytes;
    int seen_end = begin + ((batch.is_masked ? reach_end(batch, query) : query + 1) - row) * element_bytes;
    auto word = [&](int at) {
      u32 bits = bits_before(seen_end, at) & ~bits_before(seen_begin, at);
      return (seen & bits) | (hidden & ~bits);
    };

#pragma unroll 1
    for (int at = threadIdx.x % 32 * 16; at < end; at += 512) {
      if (at < begin || at + 16 > end) {
#pragma unroll 1
        for (int byte = max(at, begin); byte < min(at + 16, end); byte++) {
          line[byte] = (seen_begin <= byte && byte < seen_end ? seen : hidden) >> 8 * (byte & 3);
        }
        continue;
      }
      bool all_seen = seen_begin <= at && at + 16 <= seen_end;
      u32 same = all_seen ? seen : hidden;
      uint4 vector = {same, same, same, same};
      if (!all_seen && seen_begin < at + 16 && at < seen_end) {
        vector = {word(at), word(at + 4), word(at + 8), word(at + 12)};
      }
      *(uint4 *)(line + at) = vector;
    }
  }
}
