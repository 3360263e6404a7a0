// Every name that the real library exports, so that any program linked to it loads. They are weak,
// so a definition in another file wins. CUDA's headers are left out, as their types would clash.

#include <stdio.h>

enum { NOT_SUPPORTED = 801 };

int report(int status);

#define STUB(name)                                                     \
  __attribute__((weak)) int name(void) {                               \
    fputs("runtime double: " #name " is not implemented\n", stderr);   \
    return report(NOT_SUPPORTED);                                      \
  }

// The build writes it: one STUB(name) on each line.
#include "exported_names.h"
