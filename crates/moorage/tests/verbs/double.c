/* A stand-in for libibverbs with two devices, for what Soft-RoCE cannot show.
 *
 * It appends its calls to the file that DOUBLE_LOG names. A function fails while the folder
 * DOUBLE_FAULTS holds a file of its name, with the errno in that file. That folder also stands for
 * /sys/class/infiniband. */
#ifndef WITHOUT_SYMBOLS
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#undef ibv_reg_mr

static struct ibv_device devices[] = {{.name = "first"}, {.name = "second"}};
static struct ibv_device *list[] = {&devices[0], &devices[1], NULL};

/* Logs a call, and returns the errno with which it must fail, or 0. */
static int enter(const char *name, const char *arguments)
{
    char path[4096];
    int fault = 0;
    FILE *file = fopen(getenv("DOUBLE_LOG"), "a");
    fprintf(file, "%s(%s)\n", name, arguments);
    fclose(file);
    snprintf(path, sizeof path, "%s/%s", getenv("DOUBLE_FAULTS"), name);
    if ((file = fopen(path, "r"))) {
        if (fscanf(file, "%d", &fault) != 1)
            abort();
        fclose(file);
    }
    return errno = fault;
}

/* A region keeps its dma-buf, as the kernel does. Its handle is that descriptor, or -1. */
static struct ibv_mr *new_region(int dma_buf)
{
    struct ibv_mr *mr = calloc(1, sizeof *mr);
    mr->handle = dma_buf < 0 ? -1 : fcntl(dma_buf, F_DUPFD_CLOEXEC, 0);
    mr->lkey = 0x0a0b0c0d;
    mr->rkey = 0x01020304;
    return mr;
}

/* ENODEV stands for an empty list. */
struct ibv_device **ibv_get_device_list(int *count)
{
    int fault = enter(__func__, "");
    *count = fault ? 0 : 2;
    for (struct ibv_device **it = list; *it; it++)
        snprintf((*it)->ibdev_path, IBV_SYSFS_PATH_MAX, "%s/%s", getenv("DOUBLE_FAULTS"), (*it)->name);
    return fault == ENODEV ? list + 2 : fault ? NULL : list;
}

void ibv_free_device_list(struct ibv_device **freed) { enter(__func__, ""); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
int ibv_close_device(struct ibv_context *context) { return enter(__func__, ""); }
int ibv_dealloc_pd(struct ibv_pd *pd) { return enter(__func__, ""); }

int ibv_dereg_mr(struct ibv_mr *mr)
{
    int fault = enter(__func__, "");
    if (!fault && (int)mr->handle >= 0)
        close(mr->handle);
    return fault;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    if (enter(__func__, ""))
        return NULL;
    struct ibv_context *context = calloc(1, sizeof *context);
    context->device = device;
    return context;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    if (enter(__func__, ""))
        return NULL;
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    pd->context = context;
    return pd;
}

/* The second device has no atomics. */
int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
    attributes->max_mr_size = 5ull << 30;
    attributes->atomic_cap = context->device == devices ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
    return enter(__func__, "");
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t len, int access)
{
    char text[128];
    snprintf(text, sizeof text, "%p, %#zx, access %d", address, len, access);
    return enter(__func__, text) ? NULL : new_region(-1);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t len, uint64_t iova,
                                unsigned access)
{
    char text[128];
    snprintf(text, sizeof text, "%p, %#zx, iova %#lx, access %#x", address, len, iova, access);
    return enter(__func__, text) ? NULL : new_region(-1);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova,
                                 int fd, int access)
{
    char text[128];
    snprintf(text, sizeof text, "%#lx, %#zx, iova %#lx, file of %#lx, access %d", offset, len, iova,
             lseek(fd, 0, SEEK_END), access);
    return enter(__func__, text) ? NULL : new_region(fd);
}
#endif
