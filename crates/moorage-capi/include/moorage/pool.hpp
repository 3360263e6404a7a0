// Pools of any size and of one size, and budgets.

#ifndef MOORAGE_POOL_HPP
#define MOORAGE_POOL_HPP

#include <memory>
#include <optional>
#include <type_traits>

#include "buffer.hpp"
#include "device.hpp"

namespace moorage {

// A cap on the memory that several pools reserve together.
class budget : public handle<moorage_budget, moorage_budget_destroy> {
  public:
    using handle::handle;

    // A template, or a literal 0 would also be a null handle.
    template <class Size, class = std::enable_if_t<std::is_integral_v<Size>>>
    explicit budget(Size bytes)
        : handle(detail::output_of<moorage_budget *>(moorage_budget_create,
                                                     static_cast<std::size_t>(bytes))) {}

    std::size_t limit() const noexcept { return moorage_budget_limit(get()); }
    std::size_t used() const noexcept { return moorage_budget_used(get()); }
    // Returns the bytes that went back to the driver.
    std::size_t set_limit(std::size_t bytes) const {
        return detail::output_of<std::size_t>(moorage_budget_set_limit, get(), bytes);
    }
};

namespace detail {

// The C options of a pool, and setters for those whose zero takes a flag.
template <class Struct> struct basic_pool_options : defaults<Struct> {
    void set_thread_cache(std::size_t bytes) noexcept {
        set(this->thread_cache, bytes, MOORAGE_POOL_NO_THREAD_CACHE);
    }
    void set_patience(timeout time) noexcept {
        set(this->patience_ms, time.milliseconds(), MOORAGE_POOL_NO_PATIENCE);
    }
    void set_ticket_patience(timeout time) noexcept {
        set(this->ticket_patience_ms, time.milliseconds(), MOORAGE_POOL_NO_TICKET_PATIENCE);
    }

  private:
    template <class T> void set(T &field, T value, uint64_t flag_of_zero) noexcept {
        field = value;
        this->flags = value ? this->flags & ~flag_of_zero : this->flags | flag_of_zero;
    }
};

} // namespace detail

using pool_options = detail::basic_pool_options<moorage_pool_options>;
using block_pool_options = detail::basic_pool_options<moorage_block_pool_options>;

// The figures of this thread's latest failure, if that was a pool's that found no memory.
inline std::optional<moorage_out_of_memory> last_out_of_memory() noexcept {
    auto figures = detail::sized<moorage_out_of_memory>();
    if (moorage_last_out_of_memory(&figures) != MOORAGE_OK) return std::nullopt;
    return figures;
}

// What holds a pool's memory, read as in pool.census()->live.
class census : public handle<moorage_census, moorage_census_destroy> {
  public:
    using handle::handle;

    const moorage_census *operator->() const noexcept { return get(); }
};

// Hands out buffers of any size, and reuses each only when that is safe. Buffers may outlive it.
class pool : public handle<moorage_pool, moorage_pool_destroy> {
  public:
    using handle::handle;

    explicit pool(const moorage_source *from, const moorage_pool_options &options = pool_options())
        : handle(detail::output_of<moorage_pool *>(moorage_pool_create, from, &options)) {}
    explicit pool(const source &from, const moorage_pool_options &options = pool_options())
        : pool(from.get(), options) {}

    // With a stream, it can reuse bytes on which that still has work. `flags` are MOORAGE_ALLOC's.
    //
    // While the stream captures a graph, device memory is a temporary: the graph's other steps share its
    // bytes, so each launch may overwrite them. An input needs MOORAGE_ALLOC_LASTING.
    [[nodiscard]] buffer alloc(std::size_t bytes, const moorage_stream *on = nullptr,
                               uint32_t flags = 0) const {
        return alloc_aligned(bytes, 0, on, flags);
    }
    [[nodiscard]] buffer alloc_aligned(std::size_t bytes, std::size_t alignment,
                                       const moorage_stream *on = nullptr, uint32_t flags = 0) const {
        return buffer(detail::output_of<moorage_buffer *>(moorage_pool_alloc, get(), bytes, alignment,
                                                          on, flags));
    }

    // By bare address, as moorage_pool_malloc and moorage_pool_release. A null stream is no stream,
    // and not the default one.
    [[nodiscard]] void *allocate(std::size_t bytes, std::size_t alignment = 0,
                                 const moorage_stream *on = nullptr, uint32_t flags = 0) const {
        return detail::output_of<void *>(moorage_pool_malloc, get(), bytes, alignment, on, flags);
    }
    void deallocate(void *address, const moorage_stream *after) const {
        moorage::check(moorage_pool_release(get(), address, after));
    }

    // As safe as cudaFree. See moorage_pool_release_after_device for the cost.
    void deallocate_after_device(void *address) const {
        moorage::check(moorage_pool_release_after_device(get(), address));
    }

    void warm_up(std::size_t bytes) const { moorage::check(moorage_pool_warm_up(get(), bytes)); }

    // These return the bytes that went back to the driver.
    std::size_t trim() const { return trim_to(0); }
    std::size_t trim_to(std::size_t keep) const {
        return detail::output_of<std::size_t>(moorage_pool_trim_to, get(), keep);
    }
    std::size_t set_limit(std::size_t bytes) const {
        return detail::output_of<std::size_t>(moorage_pool_set_limit, get(), bytes);
    }
    // The contents are lost. See moorage_pool_suspend for what you promise.
    std::size_t suspend() const { return suspend(nullptr, nullptr); }
    // The stream copies the contents to `store`, and later back.
    std::size_t suspend(const moorage_pool *store, const moorage_stream *on) const {
        return detail::output_of<std::size_t>(moorage_pool_suspend, get(), store, on);
    }

    void resume(const moorage_stream *on = nullptr) const {
        moorage::check(moorage_pool_resume(get(), on));
    }
    bool is_suspended() const noexcept { return moorage_pool_is_suspended(get()); }

    void grant_access(const moorage_device *to) const {
        moorage::check(moorage_pool_grant_access(get(), to));
    }

    // SIZE_MAX if it has none of its own.
    std::size_t limit() const noexcept { return moorage_pool_limit(get()); }
    std::size_t reserved() const noexcept { return moorage_pool_reserved(get()); }
    moorage_stats stats() const {
        auto figures = detail::sized<moorage_stats>();
        moorage::check(moorage_pool_stats(get(), &figures));
        return figures;
    }
    void reset_peaks() const { moorage::check(moorage_pool_reset_peaks(get())); }
    moorage::census census() const {
        return moorage::census(detail::output_of<moorage_census *>(moorage_pool_census, get()));
    }
    void flush_trace() const { moorage::check(moorage_pool_flush_trace(get())); }
};

// Releases what outlived its pool, region or cache and is now idle. Returns the bytes from pools.
inline std::size_t collect() { return detail::output_of<std::size_t>(moorage_collect); }

// Trims every default pool, and returns the bytes that went back to the driver.
inline std::size_t default_trim() { return detail::output_of<std::size_t>(moorage_default_trim); }

// Hands out buffers of one size. Its blocks may outlive it.
class block_pool : public handle<moorage_block_pool, moorage_block_pool_destroy> {
  public:
    using handle::handle;

    block_pool(const moorage_source *from, std::size_t bytes,
               const moorage_block_pool_options &options = block_pool_options())
        : handle(detail::output_of<moorage_block_pool *>(moorage_block_pool_create, from, bytes,
                                                         &options)) {}
    block_pool(const source &from, std::size_t bytes,
               const moorage_block_pool_options &options = block_pool_options())
        : block_pool(from.get(), bytes, options) {}

    // Calls initialise(moorage_buffer *) once for each block, on any thread, before that is first handed
    // out. If it throws, the acquisition fails, and the block is prepared again later.
    template <class Initialise>
    block_pool(const moorage_source *from, std::size_t bytes, moorage_block_pool_options options,
               Initialise initialise) {
        if (options.initialise_block || options.release) {
            throw error(MOORAGE_INVALID, "the options have callbacks of their own");
        }
        auto kept = std::make_unique<Initialise>(std::move(initialise));
        options.context = kept.get();
        options.initialise_block = prepare<Initialise>;
        options.release = [](void *context) noexcept { delete static_cast<Initialise *>(context); };
        *this = block_pool(from, bytes, options);
        static_cast<void>(kept.release());
    }
    template <class Initialise>
    block_pool(const source &from, std::size_t bytes, const moorage_block_pool_options &options,
               Initialise initialise)
        : block_pool(from.get(), bytes, options, std::move(initialise)) {}

    // A pool whose blocks lie in memory that you own.
    static block_pool adopt(const moorage_adoption &memory, std::size_t bytes,
                            const moorage_block_pool_options &options = block_pool_options()) {
        return block_pool(detail::output_of<moorage_block_pool *>(moorage_block_pool_adopt, &memory,
                                                                  bytes, &options));
    }
    // The same, and `owner` is destroyed once nothing can touch the memory any more.
    template <class Owner, class = detail::if_owner<Owner>>
    static block_pool adopt_owned(const moorage_adoption &memory, Owner &&owner, std::size_t bytes,
                                  const moorage_block_pool_options &options = block_pool_options()) {
        return detail::adopt_with(memory, owner, [&](const moorage_adoption &owned) {
            return adopt(owned, bytes, options);
        });
    }

    // At the quota it waits a while for streams and tickets, but for no holder, and then throws.
    [[nodiscard]] buffer acquire(const moorage_stream *on = nullptr) const {
        return buffer(detail::output_of<moorage_buffer *>(moorage_block_pool_acquire_on, get(), on));
    }
    // It waits for holders too, and gives a null buffer if the time runs out at the quota.
    [[nodiscard]] buffer try_acquire_for(timeout time) const {
        moorage_buffer *block = nullptr;
        const moorage_status status = moorage_block_pool_acquire(get(), time.milliseconds(), &block);
        if (status != MOORAGE_TIMEOUT) moorage::check(status);
        return buffer(block);
    }
    [[nodiscard]] buffer try_acquire() const { return try_acquire_for(std::chrono::seconds(0)); }

    std::size_t block_size() const noexcept { return moorage_block_pool_block_size(get()); }
    // SIZE_MAX if it has none.
    std::size_t quota() const noexcept { return moorage_block_pool_quota(get()); }
    // How many blocks their holders must free before there is room for all who wait, and `count` more.
    std::size_t shortfall(std::size_t count) const {
        return detail::output_of<std::size_t>(moorage_block_pool_shortfall, get(), count);
    }

    // These three are for adopted memory.
    std::size_t block_count() const noexcept { return moorage_block_pool_block_count(get()); }
    std::size_t number_of(const moorage_buffer *block) const {
        return detail::output_of<std::size_t>(moorage_block_pool_number_of, get(), block);
    }
    void *address_of(std::size_t number) const {
        return detail::output_of<void *>(moorage_block_pool_address_of, get(), number);
    }

    // Pipelined copies through the pool's blocks, which should be pinned.
    void stage_upload(buffer &target, std::size_t offset, const void *from, std::size_t bytes,
                      const moorage_stream *on) const {
        moorage::check(moorage_block_pool_stage_upload(get(), target.get(), offset, from, bytes, on));
    }
    void stage_download(const moorage_buffer *from, std::size_t offset, void *to, std::size_t bytes,
                        const moorage_stream *on) const {
        moorage::check(moorage_block_pool_stage_download(get(), from, offset, to, bytes, on));
    }

    void warm_up(std::size_t blocks) const {
        moorage::check(moorage_block_pool_warm_up(get(), blocks));
    }
    std::size_t trim() const { return trim_to(0); }
    std::size_t trim_to(std::size_t keep) const {
        return detail::output_of<std::size_t>(moorage_block_pool_trim_to, get(), keep);
    }
    void grant_access(const moorage_device *to) const {
        moorage::check(moorage_block_pool_grant_access(get(), to));
    }
    moorage_stats stats() const {
        auto figures = detail::sized<moorage_stats>();
        moorage::check(moorage_block_pool_stats(get(), &figures));
        return figures;
    }
    void reset_peaks() const { moorage::check(moorage_block_pool_reset_peaks(get())); }
    moorage::census census() const {
        return moorage::census(detail::output_of<moorage_census *>(moorage_block_pool_census, get()));
    }

  private:
    template <class Initialise> static int prepare(void *context, moorage_buffer *block) noexcept {
        try {
            (*static_cast<Initialise *>(context))(block);
            return MOORAGE_OK;
        } catch (const std::bad_alloc &cause) {
            moorage_set_callback_error(cause.what());
            return MOORAGE_OUT_OF_MEMORY;
        } catch (const std::exception &cause) {
            moorage_set_callback_error(cause.what());
            return MOORAGE_DRIVER;
        } catch (...) {
            return MOORAGE_DRIVER;
        }
    }
};

} // namespace moorage

#endif
