/* A library that was loaded leaves nothing that valgrind calls lost.
 * Runs on: sim */

#define _POSIX_C_SOURCE 200809L
#include "expect.h"

int main(void) {
    moorage_device *host;
    moorage_domain *domain;
    OK(moorage_device_open("host", &host));
    EXPECT(!setenv("MOORAGE_UCX_LIBRARY", "libc.so.6", 1));
    FAILS(moorage_domain_open("ucx", host, &domain), MOORAGE_UNAVAILABLE, "its library lacks");
    moorage_device_destroy(host);
    return 0;
}
