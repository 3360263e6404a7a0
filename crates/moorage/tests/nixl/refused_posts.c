/* Stands in front of NIXL, and reports the second post as failed after it has started. */

#define _GNU_SOURCE
#include <dlfcn.h>

int nixl_capi_post_xfer_req(void *agent, void *request, void *options) {
    static int posts;
    int (*post)(void *, void *, void *) = dlsym(RTLD_NEXT, "nixl_capi_post_xfer_req");
    int status = post(agent, request, options), backend_error = -2;
    return ++posts == 2 ? backend_error : status;
}
