/* The stand-in's streams, events, copies and launches; part of stand_in.c. */

static CUstream stream_on(CUstream stream, int device) {
  stream = stream ?: &default_streams[device];
  /* What is put on a stream during a capture would not run. */
  REQUIRE(stream->device == device && !stream->is_destroyed && !stream->is_capturing);
  return stream;
}

static void *side_of_copy(uint64_t address, size_t bytes, int is_host) {
  if (!is_host) return reach(address, bytes, 1);
  REQUIRE(is_pinned(address, bytes));
  return (void *)address;
}

/* The kernels stride over their work, so a small grid does it all, and sooner. Every other launch gets
 * one. Threads run last first, so that nothing can depend on their order. */
static void run_kernel(struct work *work) {
  static int launches;
  unsigned blocks = launches++ % 2 && work->grid[0] > 3 ? 3 : work->grid[0];
  struct place at = {.block_size_x = work->threads, .grid_size_x = blocks};
  for (at.block_y = work->grid[1]; at.block_y-- > 0;) {
    for (at.block_x = blocks; at.block_x-- > 0;) {
      for (at.thread_x = work->threads; at.thread_x-- > 0;) work->kernel->run(work->parameters, &at);
    }
  }
}

static void run_until(CUstream stream, uint64_t mark) {
  for (running_on = stream->device; stream->done < mark; stream->done++) {
    struct work *work = stream->first;
    stream->first = work->next;
    /* To time the host alone, only the first stream does its work. That is the self-check's. */
    static CUstream first;
    first = first ?: stream;
    int is_wanted = stream == first || !setting("STAND_IN_IDLE", 0);
    if (is_wanted && work->kernel) {
      run_kernel(work);
    } else if (is_wanted) {
      void *from = work->staged ?: side_of_copy(work->from, work->bytes, work->from_host);
      memcpy(side_of_copy(work->to, work->bytes, work->to_host), from, work->bytes);
    }
    for (int n = 0; n < MAX_PARAMETERS; n++) free(work->parameters[n]);
    free(work->staged);
    free(work);
  }
}

static CUresult put_on(CUstream stream, struct work work) {
  struct work *kept = memcpy(malloc(sizeof work), &work, sizeof work);
  *(stream->first ? &stream->last->next : &stream->first) = kept;
  stream->last = kept;
  stream->queued++;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  struct work copy = {.from = (uint64_t)from, .from_host = 1, .to = to, .bytes = bytes};
  if (!is_pinned(copy.from, bytes)) copy.staged = memcpy(malloc(bytes), from, bytes);
  return put_on(stream_on(stream, device), copy);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  stream = stream_on(stream, device);
  if (is_pinned((uint64_t)to, bytes)) {
    return put_on(stream, (struct work){.from = from, .to = (uint64_t)to, .to_host = 1, .bytes = bytes});
  }
  /* To pageable memory, a driver returns only when the copy is done. */
  run_until(stream, stream->queued);
  memcpy(to, reach(from, bytes, 1), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  return put_on(stream_on(stream, device), (struct work){.from = from, .to = to, .bytes = bytes});
}

/* A module is its context, and a function its kernel's number and its device. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  IN_CONTEXT;
#ifndef PLANTED
  REQUIRE(strcmp(image, shipped_ptx) == 0);
#endif
  *module = (CUmodule)&contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  IN_CONTEXT;
  for (uintptr_t n = 0; n < sizeof kernels / sizeof *kernels; n++) {
    *function = (CUfunction)((n + 1) * DEVICES + ((CUcontext)module)->device);
    if (strcmp(kernels[n].name, name) == 0) return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra) {
  IN_CONTEXT;
  REQUIRE((uintptr_t)function % DEVICES == (uintptr_t)device && !extra && !shared_bytes);
  REQUIRE(x >= 1 && x < 1u << 31 && y >= 1 && y < 65536 && z == 1);
  REQUIRE(threads >= 1 && threads <= 1024 && threads_y == 1 && threads_z == 1);
  struct work launch = {.grid = {x, y}, .threads = threads};
  launch.kernel = &kernels[(uintptr_t)function / DEVICES - 1];
  for (size_t n = 0, bytes; (bytes = launch.kernel->parameter_bytes[n]); n++) {
    launch.parameters[n] = memcpy(malloc(bytes), parameters[n], bytes);
  }
  return put_on(stream_on(stream, device), launch);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);
  *stream = calloc(1, sizeof **stream);
  (*stream)->device = device;
  return CUDA_SUCCESS;
}

/* Its events outlive it, so it is only marked. */
CUresult cuStreamDestroy(CUstream stream) { IN_CONTEXT; stream_on(stream, device)->is_destroyed = 1; return 0; }

void stand_in_capture(CUstream stream, int is_capturing) { stream->is_capturing = is_capturing; }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  IN_CONTEXT;
  REQUIRE(stream && !stream->is_destroyed);
  *status = stream->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT;
  stream = stream_on(stream, device);
  run_until(stream, stream->queued);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  IN_CONTEXT;
  *event = calloc(1, sizeof **event);
  (*event)->device = device;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT;
  event->stream = stream_on(stream, event->device);
  event->mark = event->stream->queued;
  event->refusals = 0;
  return CUDA_SUCCESS;
}

/* To ask again and again is to wait. */
CUresult cuEventQuery(CUevent event) {
  IN_CONTEXT;
  REQUIRE(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  int is_early = event->stream->done < event->mark;
  if (is_early && event->refusals++ < setting("STAND_IN_REFUSALS", 12)) return CUDA_ERROR_NOT_READY;
  run_until(event->stream, event->mark);
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) { IN_CONTEXT; run_until(event->stream, event->mark); return 0; }
CUresult cuEventDestroy(CUevent event) { IN_CONTEXT; free(event); return 0; }
