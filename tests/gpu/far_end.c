/* Runs the last warp of the dense mask's kernel for 3 rows of 40,000 floats a side, 19 GB in all, and
 * prints where its stores begin and end, and how many bytes they have. */

#include <stdint.h>
#include <stdio.h>

struct place {
  uint32_t thread_x, block_size_x, block_x, block_y, grid_size_x;
};
struct kernel {
  const char *name;
  void (*run)(void **parameters, const struct place *at);
  size_t parameter_bytes[8];
};

/* No real memory is near this address, so anything from here on is a store into the mask. */
static uint64_t out = 1ull << 60, lowest = UINT64_MAX, highest, stored;

static void *reach(uint64_t address, size_t bytes, size_t alignment) {
  static uint32_t ignored[4];
  if (address < out) return (void *)address;
  lowest = address < lowest ? address : lowest;
  highest = address + bytes > highest ? address + bytes : highest;
  stored += bytes;
  return ignored;
}

#include "kernels.c"

int main(void) {
  uint32_t bounds[] = {0, 40000, 80000, 120000}, element_bytes = 4, seen = 0, hidden = 1;
  struct {
    void *arrays[4];
    uint32_t sizes[10];
  } batch = {{NULL, bounds}, {3, 40000, 3, 0, 0, 1, UINT32_MAX}};
  void *parameters[] = {&batch, &out, &element_bytes, &seen, &hidden};
  struct place at = {.block_size_x = 32, .block_x = 119999, .grid_size_x = 120000};
  for (; at.thread_x < 32; at.thread_x++) dense_mask(parameters, &at);
  printf("%lu %lu %lu\n", lowest - out, highest - out, stored);
}
