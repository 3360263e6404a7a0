/* Memory types as UCX tells them apart, and asking a driver about a pointer.
 * Runs on: sim cuda hip7 */

#include <ucs/memory/memory_type.h>

#include "card.h"

static bool same(moorage_memory_type one, moorage_memory_type other) {
    return one.kind == other.kind && one.vendor == other.vendor && one.device == other.device;
}

static void check_predicates(moorage_memory_type memory, uint32_t kind, uint32_t vendor) {
    bool device = kind == MOORAGE_KIND_DEVICE, managed = kind == MOORAGE_KIND_MANAGED;
    bool cuda = vendor == MOORAGE_VENDOR_CUDA, rocm = vendor == MOORAGE_VENDOR_HIP;
    EXPECT(memory.kind == kind);
    EXPECT(memory.vendor == (kind == MOORAGE_KIND_HOST ? MOORAGE_VENDOR_SYSTEM : vendor));
    EXPECT(moorage_memory_is_host(memory) == (!device && !managed));
    EXPECT(moorage_memory_is_gpu(memory) == device && moorage_memory_is_cpu_accessible(memory) == !device);
    EXPECT(moorage_memory_is_cuda(memory) == (cuda && device));
    EXPECT(moorage_memory_is_cuda_managed(memory) == (cuda && managed));
    EXPECT(moorage_memory_is_rocm(memory) == (rocm && device));
    EXPECT(moorage_memory_is_rocm_managed(memory) == (rocm && managed));

    int in_ucx = -1;
    if (cuda) in_ucx = device ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_CUDA_MANAGED;
    if (rocm) in_ucx = device ? UCS_MEMORY_TYPE_ROCM : UCS_MEMORY_TYPE_ROCM_MANAGED;
    if (!device && !managed) in_ucx = UCS_MEMORY_TYPE_HOST;
    EXPECT(moorage_memory_to_ucx(memory) == in_ucx);
}

/* Returns the id of an allocation of that kind, which is freed again. */
static uint64_t check_kind(const moorage_device *device, uint32_t kind, uint32_t vendor) {
    moorage_pool_options options = {.struct_size = sizeof options, .growth = MOORAGE_GROWTH_PASS_THROUGH};
    moorage_source *source;
    moorage_pool *pool;
    moorage_buffer *buffer;
    moorage_descriptor *descriptor;
    moorage_memory_type of_source, of_pool, of_buffer, of_descriptor;
    moorage_span span, allocation;
    uint64_t id;
    OK(moorage_source_create(device, kind, &source));
    OK(moorage_pool_create(source, &options, &pool));
    OK(moorage_pool_alloc(pool, 5000, 0, NULL, 0, &buffer));
    OK(moorage_buffer_describe(buffer, MOORAGE_ACCESS_LOCAL, &descriptor));
    OK(moorage_source_memory_type(source, &of_source));
    OK(moorage_pool_memory_type(pool, &of_pool));
    OK(moorage_buffer_memory_type(buffer, &of_buffer));
    OK(moorage_descriptor_memory_type(descriptor, &of_descriptor));
    OK(moorage_buffer_span(buffer, &span));
    check_predicates(of_buffer, kind, vendor);
    EXPECT(same(of_source, of_buffer) && same(of_descriptor, of_buffer) && same(span.memory, of_buffer));
    EXPECT(same(of_pool, of_buffer) && span.address == moorage_buffer_address(buffer) && span.size == 5000);

    OK(moorage_device_inspect(device, (char *)span.address + 4999, &allocation, &id));
    if (kind == MOORAGE_KIND_HOST) {
        EXPECT(!allocation.address && !allocation.size && moorage_memory_is_host(allocation.memory));
    } else {
        EXPECT(allocation.address == span.address && allocation.size >= 5000);
        EXPECT(same(allocation.memory, of_buffer));
    }
    moorage_descriptor_destroy(descriptor);
    moorage_buffer_free(buffer);
    moorage_pool_destroy(pool);
    moorage_source_destroy(source);
    return id;
}

static void a_type_that_is_not_valid_is_nothing(void) {
    static char byte;
    moorage_span bad_kind = {&byte, 1, {.kind = 9}}, bad_vendor = {&byte, 1, {.vendor = 9}};
    moorage_domains *none;
    moorage_region *region;
    EXPECT(!moorage_memory_is_host(bad_vendor.memory) && !moorage_memory_is_cpu_accessible(bad_kind.memory));
    EXPECT(moorage_memory_to_ucx(bad_kind.memory) == -1);
    OK(moorage_domains_create(&none));
    FAILS(moorage_region_borrow_span(&bad_kind, none, &region), MOORAGE_INVALID, "MOORAGE_KIND");
    FAILS(moorage_region_borrow_span(&bad_vendor, none, &region), MOORAGE_INVALID, "MOORAGE_VENDOR");
    moorage_domains_destroy(none);
}

int main(void) {
    moorage_device *device, *host;
    moorage_span allocation = {.size = 1};
    OK(moorage_device_open(NULL, &device));
    char letter = moorage_device_name(device)[0];
    uint32_t vendor = letter == 'c' ? MOORAGE_VENDOR_CUDA : letter == 'h' ? MOORAGE_VENDOR_HIP : MOORAGE_VENDOR_SIM;
    for (uint32_t kind = 0; kind <= MOORAGE_KIND_MANAGED; kind++) check_kind(device, kind, vendor);
    uint64_t id = check_kind(device, MOORAGE_KIND_DEVICE, vendor);
    EXPECT(check_kind(device, MOORAGE_KIND_DEVICE, vendor) != id);
    a_type_that_is_not_valid_is_nothing();

    OK(moorage_device_open("host", &host));
    OK(moorage_device_inspect(host, &id, &allocation, NULL));
    EXPECT(allocation.size == 0);
    moorage_device_destroy(host);
    moorage_device_destroy(device);
    return 0;
}
