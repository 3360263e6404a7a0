/* Checks that end the program with the line and Moorage's last error. */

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
