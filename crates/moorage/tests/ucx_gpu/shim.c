/* Goes in front of a UCX that was built without CUDA, and is as strict about the thread's context as
 * the CUDA transports before 1.19. In a put, the memory that it is told is CUDA's must really be the
 * host's. A get reads the CUDA double's memory, in this process only.
 * Every other function is found in the real library, against which this one is linked. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

static int has_seen_cuda;

/* Once CUDA memory is in play, any call may copy some. */
static void need_context(const char *call, int is_cuda) {
  has_seen_cuda |= is_cuda;
  if (!has_seen_cuda) return;
  void *context = NULL, *driver = dlopen("libcuda.so.1", RTLD_NOW);
  int (*get_current)(void **) = driver ? dlsym(driver, "cuCtxGetCurrent") : NULL;
  if (get_current && get_current(&context) == 0 && context) return;
  fprintf(stderr, "%s was called with no CUDA context\n", call);
  abort();
}

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attributes) {
  ucs_status_t status = REAL(ucp_context_query)(context, attributes);
  attributes->memory_types |= 1 << UCS_MEMORY_TYPE_CUDA;
  return status;
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params, ucp_mem_h *memory) {
  need_context(__func__, params->memory_type == UCS_MEMORY_TYPE_CUDA);
  ucp_mem_map_params_t as_host = {.field_mask = params->field_mask, .address = params->address,
                                  .length = params->length, .flags = params->flags, .prot = params->prot};
  return REAL(ucp_mem_map)(context, &as_host, memory);
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h endpoint, const void *local, size_t len, uint64_t remote,
                             ucp_rkey_h key, const ucp_request_param_t *params) {
  need_context(__func__, params->memory_type == UCS_MEMORY_TYPE_CUDA);
  return REAL(ucp_put_nbx)(endpoint, local, len, remote, key, &(ucp_request_param_t){0});
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h endpoint, void *local, size_t len, uint64_t remote,
                             ucp_rkey_h key, const ucp_request_param_t *params) {
  if (!has_seen_cuda) return REAL(ucp_get_nbx)(endpoint, local, len, remote, key, params);
  need_context(__func__, 0);
  int (*copy)(void *, uint64_t, size_t) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemcpyDtoH_v2");
  return UCS_STATUS_PTR(copy(local, remote, len) == 0 ? UCS_OK : UCS_ERR_IO_ERROR);
}

unsigned ucp_worker_progress(ucp_worker_h worker) {
  static __thread __typeof__(ucp_worker_progress) *real;
  if (!real) real = REAL(ucp_worker_progress);
  need_context(__func__, 0);
  return real(worker);
}

void ucp_worker_destroy(ucp_worker_h worker) {
  need_context(__func__, 0);
  REAL(ucp_worker_destroy)(worker);
}
