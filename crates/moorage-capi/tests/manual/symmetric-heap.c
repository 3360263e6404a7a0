#include <moorage.h>

static int global;

int main(void) {
    moorage_group *group;
    moorage_heap *heap;
    int one = 1;
    if (moorage_group_from_env(&group) || moorage_heap_create(group, NULL, &heap)) return 1;
BLOCK
    if (moorage_heap_put(heap, &global, &one, sizeof one, 0) || moorage_heap_destroy(heap)) return 1;
    moorage_group_destroy(group);
    return global != 1;
}
