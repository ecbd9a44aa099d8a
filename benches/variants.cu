// Kernels on trial, which variants.py times. Each writes the same bytes as one of kernels/expand.cu,
// and takes its place once it has won on a card. This file is compiled as the end of that one.

// All that a causal mask is made from.
struct Rows {
  const u32 *bounds;
  u32 rows, width, segments, window;
};

DEVICE Batch batch_of(const Rows &rows) {
  Batch batch = {};
  batch.bounds = rows.bounds, batch.rows = rows.rows, batch.width = rows.width;
  batch.segments = rows.segments, batch.window = rows.window;
  return batch;
}

// One query's line of the dense mask. It steps to the next query without a search.
struct Line {
  u32 query, column, segment, segment_begin, segment_end;
};

DEVICE Line line_of(const Batch &batch, u32 query) {
  u32 segment = segment_of(batch, query);
  return {query, query % batch.width, segment, batch.bounds[segment], batch.bounds[segment + 1]};
}

DEVICE void step(const Batch &batch, Line &line) {
  line.query++;
  line.column = line.column + 1 == batch.width ? 0 : line.column + 1;
#pragma unroll 1
  while (line.query >= line.segment_end) {
    line.segment_begin = line.segment_end;
    line.segment_end = batch.bounds[++line.segment + 1];
  }
}

// One bit for each of a vector's 16 bytes that lies before byte `limit`.
DEVICE u32 bytes_before(int limit) { return (1u << min(max(limit, 0), 16)) - 1; }

// As dense_mask, but a warp writes an aligned tile of the mask, however many lines that holds. Short
// lines then share one search, and a line of odd length needs no stores of single bytes.
// `tile_bytes` is a multiple of 512.
extern "C" __global__ void dense_mask_by_tiles(Rows rows, unsigned char *out, u32 element_bytes,
                                               u32 seen, u32 hidden, u32 tile_bytes) {
  Batch batch = batch_of(rows);
  u32 tokens = batch.rows * batch.width, line_bytes = batch.width * element_bytes;
  u64 bytes = (u64)tokens * line_bytes, stride = (u64)gridDim.x * (blockDim.x / 32) * tile_bytes;
  u32 warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  for (u64 first = (u64)warp * tile_bytes + threadIdx.x % 32 * 16; first < bytes; first += stride) {
    u64 end = min(first + tile_bytes, bytes);
    Line line = line_of(batch, first / line_bytes);
    // Where the vector starts in the line. That is negative if it starts in a line before.
    int at = first - (u64)line.query * line_bytes;

#pragma unroll 1
    for (u64 offset = first; offset < end; offset += 512, at += 512) {
      u32 is_seen = 0;
#pragma unroll 1
      for (;; at -= line_bytes, step(batch, line)) {
        u32 keys_before = min(line.query - line.segment_begin, batch.window - 1);
        is_seen |= bytes_before((line.column + 1) * element_bytes - at) &
                   ~bytes_before((line.column - keys_before) * element_bytes - at);
        if (at + 16 <= (int)line_bytes || line.query + 1 == tokens) break;
      }
      auto word = [&](u32 number) {
        // The product moves each of four bits to a byte of its own.
        u32 bits = ((is_seen >> 4 * number & 15) * 0x204081 & 0x01010101) * 255;
        return (seen & bits) | (hidden & ~bits);
      };
      if (offset + 16 <= bytes) {
        *(uint4 *)(out + offset) = {word(0), word(1), word(2), word(3)};
        continue;
      }
#pragma unroll 1
      for (u32 byte = 0; offset + byte < bytes; byte++) out[offset + byte] = word(byte / 4) >> 8 * (byte & 3);
    }
  }
}

// The four block tables of one pass.
struct Tables {
  u32 *array[4];
};

// As expand_arrays for the block tables, but a warp searches once for a block, and writes its two
// counts and its two lines of indices. blockIdx.y is 1 for the backward pass.
extern "C" __global__ void block_tables_by_lines(Rows rows, Tables forward, Tables backward) {
  Batch batch = batch_of(rows);
  u32 pass = blockIdx.y * BACKWARD, *out[4];
#pragma unroll
  for (u32 table = 0; table < 4; table++) out[table] = pass ? +backward.array[table] : +forward.array[table];
  u32 blocks = (batch.width + BLOCK - 1) / BLOCK, warps = gridDim.x * (blockDim.x / 32);
  u32 first = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  for (u32 line = first; line < batch.rows * blocks; line += warps) {
    Met met = blocks_met(batch, pass, blocks, line);
    if (lane == 0) out[0][line] = met.partial, out[FULL][line] = met.full;
#pragma unroll 1
    for (u32 at = lane; at < blocks; at += 32) {
      out[INDICES][(u64)line * blocks + at] = block_at(met, 0, at);
      out[FULL | INDICES][(u64)line * blocks + at] = block_at(met, FULL, at);
    }
  }
}
