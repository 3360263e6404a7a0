/* An OpenCL layer that makes PoCL as awkward as the standard lets a driver be: new memory is
 * dirty, only SVM can be filled, and releasing a queue waits for its work. It also counts objects
 * and, when asked, changes the driver's answers. */
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Set by a test; 0 leaves the driver's answer alone. */
atomic_long hidden_svm_bits, device_type, is_version_1, largest_allocation, event_state;
/* Read by a test. */
atomic_long allocations, queues, events, unflushed;

static const cl_icd_dispatch *next;
static cl_icd_dispatch table;

/* Tests under this layer allocate on one thread. */
enum { SLOTS = 64 };
static struct { char *base; size_t len; } svm[SLOTS];

static cl_int device_info(cl_device_id device, cl_device_info name, size_t room, void *value,
                          size_t *len) {
  cl_int status = next->clGetDeviceInfo(device, name, room, value, len);
  if (status || !value) return status;
  cl_ulong number = 0;
  if (room == sizeof number) memcpy(&number, value, room);
  if (name == CL_DEVICE_SVM_CAPABILITIES) number &= ~hidden_svm_bits;
  if (name == CL_DEVICE_TYPE && device_type) number = device_type;
  if (name == CL_DEVICE_MAX_MEM_ALLOC_SIZE && largest_allocation) number = largest_allocation;
  if (room == sizeof number) memcpy(value, &number, room);
  if (name == CL_DEVICE_VERSION && is_version_1) memcpy(value, "OpenCL 1.2", 10);
  return status;
}

static int slot_of(const void *base) {
  for (int slot = 0; slot < SLOTS; slot++)
    if (svm[slot].base == base) return slot;
  abort();
}

/* Addresses are 128 past a page, so that no larger alignment is met by luck. */
static void *svm_alloc(cl_context context, cl_svm_mem_flags flags, size_t len, cl_uint alignment) {
  char *real = next->clSVMAlloc(context, flags, len + 8192, alignment);
  if (!real) return NULL;
  char *base = real + 4096 - (size_t)real % 4096 + 128;
  ((char **)base)[-1] = real;
  int slot = slot_of(NULL);
  svm[slot].base = memset(base, 0xa5, len);
  svm[slot].len = len;
  allocations++;
  return base;
}

static void svm_free(cl_context context, void *base) {
  svm[slot_of(base)].base = NULL;
  allocations--;
  next->clSVMFree(context, ((char **)base)[-1]);
}

static cl_int fill(cl_command_queue queue, void *target, const void *pattern, size_t width,
                   size_t len, cl_uint count, const cl_event *waits, cl_event *event) {
  for (int slot = 0; slot < SLOTS; slot++) {
    char *base = svm[slot].base, *start = target;
    if (base && base <= start && start + len <= base + svm[slot].len) {
      unflushed++;
      return next->clEnqueueSVMMemFill(queue, target, pattern, width, len, count, waits, event);
    }
  }
  return CL_INVALID_VALUE;
}

static cl_int copy(cl_command_queue queue, cl_bool blocking, void *target, const void *source,
                   size_t len, cl_uint count, const cl_event *waits, cl_event *event) {
  unflushed++;
  return next->clEnqueueSVMMemcpy(queue, blocking, target, source, len, count, waits, event);
}

static cl_int marker(cl_command_queue queue, cl_uint count, const cl_event *waits,
                     cl_event *event) {
  unflushed++;
  events++;
  return next->clEnqueueMarkerWithWaitList(queue, count, waits, event);
}

static cl_int flush(cl_command_queue queue) {
  unflushed = 0;
  return next->clFlush(queue);
}

static cl_event user_event(cl_context context, cl_int *status) {
  events++;
  return next->clCreateUserEvent(context, status);
}

static cl_int event_info(cl_event event, cl_event_info name, size_t room, void *value,
                         size_t *len) {
  cl_int status = next->clGetEventInfo(event, name, room, value, len);
  if (name == CL_EVENT_COMMAND_EXECUTION_STATUS && event_state) *(cl_int *)value = event_state;
  return status;
}

static cl_int wait(cl_uint count, const cl_event *list) {
  if (event_state) return CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST;
  return next->clWaitForEvents(count, list);
}

static cl_int release_event(cl_event event) {
  events--;
  return next->clReleaseEvent(event);
}

static cl_command_queue create_queue(cl_context context, cl_device_id device,
                                     const cl_queue_properties *properties, cl_int *status) {
  queues++;
  return next->clCreateCommandQueueWithProperties(context, device, properties, status);
}

static cl_int retain_queue(cl_command_queue queue) {
  queues++;
  return next->clRetainCommandQueue(queue);
}

static cl_int release_queue(cl_command_queue queue) {
  next->clFinish(queue);
  queues--;
  return next->clReleaseCommandQueue(queue);
}

cl_int clGetLayerInfo(cl_layer_info name, size_t room, void *value, size_t *len) {
  cl_layer_api_version version = CL_LAYER_API_VERSION_100;
  if (name != CL_LAYER_API_VERSION || (value && room < sizeof version)) return CL_INVALID_VALUE;
  if (value) memcpy(value, &version, sizeof version);
  if (len) *len = sizeof version;
  return CL_SUCCESS;
}

cl_int clInitLayer(cl_uint count, const cl_icd_dispatch *below, cl_uint *our_count,
                   const cl_icd_dispatch **ours) {
  (void)count;
  next = below;
  table.clGetDeviceInfo = device_info;
  table.clSVMAlloc = svm_alloc;
  table.clSVMFree = svm_free;
  table.clEnqueueSVMMemFill = fill;
  table.clEnqueueSVMMemcpy = copy;
  table.clEnqueueMarkerWithWaitList = marker;
  table.clFlush = flush;
  table.clCreateUserEvent = user_event;
  table.clGetEventInfo = event_info;
  table.clWaitForEvents = wait;
  table.clReleaseEvent = release_event;
  table.clCreateCommandQueueWithProperties = create_queue;
  table.clRetainCommandQueue = retain_queue;
  table.clReleaseCommandQueue = release_queue;
  *our_count = sizeof table / sizeof(void *);
  *ours = &table;
  return CL_SUCCESS;
}
