/* The packed ranges of a GetMany. Each travels as the whole blocks that it touches. */
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "packed arrays are little-endian on the wire, and used as they are"
#endif

#define BLOCK_BYTES 4096
#define CHECKSUM_BYTES 4

struct range {
    uint32_t key, offset, length;
};

static inline struct range range_at(const void *ranges, size_t number)
{
    struct range range;
    memcpy(&range, (const char *)ranges + number * sizeof range, sizeof range);
    return range;
}

static inline uint32_t first_block_of(struct range range)
{
    return range.offset / BLOCK_BYTES;
}

static inline uint32_t blocks_of(struct range range)
{
    uint64_t span = (uint64_t)(range.offset % BLOCK_BYTES) + range.length;
    return (uint32_t)((span + BLOCK_BYTES - 1) / BLOCK_BYTES);
}
