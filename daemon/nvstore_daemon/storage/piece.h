/* Blocks of a device, and the block of memory where they go. `disk.PIECE` is the same. */
#include <stdint.h>

struct piece {
    uint64_t block;
    uint32_t memory_block, size_blocks;
};
