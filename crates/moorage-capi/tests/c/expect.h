/* Checks that end the program with the line and Moorage's last error. */

#ifndef EXPECT_H
#define EXPECT_H

#include <moorage.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s (%s)\n", __FILE__, __LINE__, #condition,                    \
                    moorage_last_error());                                                         \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

#define OK(call) EXPECT((call) == MOORAGE_OK)
#define FAILS(call, status, words) EXPECT((call) == (status) && strstr(moorage_last_error(), words))
#define IS_SPARE_ZERO(value) (!memcmp((value).spare, (uint64_t[4]){0}, sizeof (value).spare))

#ifdef __cplusplus
template <class Exception, class Work> bool throws(Work work, const char *words = "") {
    try {
        work();
    } catch (const Exception &exception) {
        return strstr(exception.what(), words) != nullptr;
    }
    return false;
}
#endif

#endif
