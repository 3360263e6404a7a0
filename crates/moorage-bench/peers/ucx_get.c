/* Reads blocks from another process with bare UCX calls. */

#include <ucp/api/ucp.h>

static ucp_worker_h worker;
static ucp_ep_h endpoint;
static ucp_rkey_h key;

/* What it makes lasts until the process ends. */
int peer_connect(const void *address, const void *packed_key) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    ucp_worker_params_t worker_params = {0};
    ucp_ep_params_t endpoint_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                       .address = address};
    ucp_context_h context;
    return ucp_init(&params, NULL, &context) != UCS_OK ||
           ucp_worker_create(context, &worker_params, &worker) != UCS_OK ||
           ucp_ep_create(worker, &endpoint_params, &endpoint) != UCS_OK ||
           ucp_ep_rkey_unpack(endpoint, packed_key, &key) != UCS_OK;
}

int peer_get(void *const *local, const uint64_t *remote, size_t count, size_t length) {
    const ucp_request_param_t none = {0};
    const ucp_request_param_t to_host = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                         .memory_type = UCS_MEMORY_TYPE_HOST};
    ucs_status_ptr_t request;
    ucs_status_t status;
    for (size_t index = 0; index < count; index++) {
        request = ucp_get_nbx(endpoint, local[index], length, remote[index], key, &to_host);
        if (UCS_PTR_IS_ERR(request)) return 1;
        if (request != NULL) ucp_request_free(request);
    }
    request = ucp_ep_flush_nbx(endpoint, &none);
    if (!UCS_PTR_IS_PTR(request)) return request != NULL;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        ucp_worker_progress(worker);
    }
    ucp_request_free(request);
    return status != UCS_OK;
}
