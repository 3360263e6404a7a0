// Devices, and their sources of memory.

#ifndef MOORAGE_DEVICE_HPP
#define MOORAGE_DEVICE_HPP

#include <algorithm>
#include <string>
#include <vector>

#include "core.hpp"

namespace moorage {

// While this lives, a GPU is current on the thread that made it.
using current_gpu = handle<moorage_current_gpu, moorage_current_gpu_destroy>;

// One device, or one backend that has none.
struct probe {
    std::string name;
    unsigned priority;
    moorage_status status;
    // Why it is absent, or empty.
    std::string reason;
};

// A GPU, the host, or the simulator.
class device : public handle<moorage_device, moorage_device_destroy> {
  public:
    using handle::handle;

    // Opens "host", "sim", "cuda:N", "hip:N" or "opencl:N".
    explicit device(const char *name)
        : handle(detail::output_of<moorage_device *>(moorage_device_open, name)) {}
    explicit device(const std::string &name) : device(name.c_str()) {}

    // The one that MOORAGE_DEVICE names, or else the best.
    static device best() { return device(static_cast<const char *>(nullptr)); }

    // Tries every device, from the highest priority down.
    static std::vector<probe> survey() {
        const handle<moorage_survey, moorage_survey_destroy> all(
            detail::output_of<moorage_survey *>(moorage_device_survey));
        std::vector<probe> probes;
        for (std::size_t index = 0; index < moorage_survey_count(all); index++) {
            auto found = detail::sized<moorage_probe>();
            moorage::check(moorage_survey_probe(all, index, &found));
            probes.push_back({found.name, found.priority, found.status, found.reason});
        }
        return probes;
    }

    const char *name() const noexcept { return moorage_device_name(get()); }
    moorage_device_info info() const {
        auto filled = detail::sized<moorage_device_info>();
        moorage::check(moorage_device_describe(get(), &filled));
        return filled;
    }
    uint32_t native_kind() const { return static_cast<uint32_t>(info().native_kind); }
    std::size_t total_memory() const { return info().total_memory; }
    std::size_t free_memory() const {
        return detail::output_of<std::size_t>(moorage_device_free_memory, get());
    }

    [[nodiscard]] current_gpu make_current() const {
        return current_gpu(
            detail::output_of<moorage_current_gpu *>(moorage_device_make_current, get()));
    }
    void flush_remote_writes() const { moorage::check(moorage_device_flush_remote_writes(get())); }
    void trim() const { moorage::check(moorage_device_trim(get())); }
};

inline moorage_host_limits host_limits() {
    auto limits = detail::sized<moorage_host_limits>();
    moorage::check(moorage_host_read_limits(&limits));
    return limits;
}

// The NUMA nodes that have memory.
inline std::vector<uint32_t> numa_nodes() {
    std::vector<uint32_t> nodes(detail::output_of<std::size_t>(moorage_host_numa_nodes, nullptr, 0U));
    const auto count =
        detail::output_of<std::size_t>(moorage_host_numa_nodes, nodes.data(), nodes.size());
    nodes.resize(std::min(count, nodes.size()));
    return nodes;
}

using source_options = detail::defaults<moorage_source_options>;
using source_callbacks = detail::defaults<moorage_source_callbacks>;

// One MOORAGE_KIND of memory of one device.
class source : public handle<moorage_source, moorage_source_destroy> {
  public:
    using handle::handle;

    source(const moorage_device *of, uint32_t kind,
           const moorage_source_options &options = source_options())
        : handle(detail::output_of<moorage_source *>(moorage_source_create_with, of, kind, &options)) {}

    source(const device &of, uint32_t kind, const moorage_source_options &options = source_options())
        : source(of.get(), kind, options) {}

    // Memory of your own.
    source(const moorage_device *of, uint32_t kind, const moorage_source_callbacks &callbacks)
        : handle(detail::output_of<moorage_source *>(moorage_source_from_callbacks, of, kind,
                                                     &callbacks)) {}

    moorage_source_info info() const {
        auto filled = detail::sized<moorage_source_info>();
        moorage::check(moorage_source_describe(get(), &filled));
        return filled;
    }
};

// One allocation straight from a source. Finish your work on it before it is destroyed.
class chunk : public handle<moorage_chunk, moorage_chunk_destroy> {
  public:
    using handle::handle;

    chunk(const moorage_source *from, std::size_t bytes, std::size_t alignment = 0)
        : handle(detail::output_of<moorage_chunk *>(moorage_chunk_create, from, bytes, alignment)) {}
    chunk(const source &from, std::size_t bytes, std::size_t alignment = 0)
        : chunk(from.get(), bytes, alignment) {}

    void *address() const noexcept { return moorage_chunk_address(get()); }
    std::size_t size() const noexcept { return moorage_chunk_size(get()); }
};

} // namespace moorage

#endif
