// The base of the handles, and timeouts.
// Runs on: cuda hip7

#include <moorage/core.hpp>
#include <type_traits>

#include "driver.h"

using namespace std::chrono_literals;
using moorage::timeout;
using device_handle = moorage::handle<moorage_device, moorage_device_destroy>;

static_assert(timeout(2s).milliseconds() == 2000 && timeout(1us).milliseconds() == 1);
static_assert(timeout(-1s).milliseconds() == 0 && timeout::forever().milliseconds() < 0);
static_assert(!std::is_copy_constructible_v<device_handle>);
static_assert(!std::is_convertible_v<device_handle &, moorage_device *>);

int main() {
    using moorage::detail::output_of;
    device_handle first(output_of<moorage_device *>(moorage_device_open, gpu_name(1)));
    device_handle second = std::move(first);
    EXPECT(!first && second && strcmp(moorage_device_name(second), gpu_name(1)) == 0);
    EXPECT(throws<moorage::error>([] { output_of<moorage_device *>(moorage_device_open, "tpu"); }, "tpu"));

    gpu_set_device(0);
    void *raw = gpu_stream_create();
    FAILS(moorage_stream_synchronize(static_cast<moorage_stream *>(raw)), MOORAGE_INVALID, "stream_wrap");
    gpu_stream_destroy(raw);
}
