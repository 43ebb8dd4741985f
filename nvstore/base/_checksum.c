/* CRC32C through ISA-L, over data that may be scattered in memory. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <endian.h>
#include <isa-l/crc.h>
#include <stdint.h>
#include <string.h>

#include "ranges.h"

/* Below this, giving up the GIL costs more than the checksums do. */
#define UNLOCK_BYTES (64 * 1024)
#define STEP_BYTES (1 << 30)

/* ISA-L neither inverts the state it is given nor the one it returns, and takes an int. */
static uint32_t extend(uint32_t state, const void *data, size_t size)
{
    unsigned char *next = (unsigned char *)data;
    for (; size > STEP_BYTES; size -= STEP_BYTES, next += STEP_BYTES)
        state = crc32_iscsi(next, STEP_BYTES, state);
    return size ? crc32_iscsi(next, (int)size, state) : state;
}

static PyObject *crc32c(PyObject *module, PyObject *args)
{
    Py_buffer data;
    unsigned int previous = 0;
    if (!PyArg_ParseTuple(args, "y*|I", &data, &previous))
        return NULL;
    uint32_t crc = ~extend(~previous, data.buf, (size_t)data.len);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(crc);
}

static void sum_blocks(const Py_buffer *views, Py_ssize_t count, uint32_t seed, uint32_t block,
                       char *out)
{
    uint32_t state = 0;
    size_t filled = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        const char *next = views[i].buf;
        size_t left = (size_t)views[i].len;
        while (left) {
            if (!filled) {
                uint32_t number = htole32(block++);
                state = extend(seed, &number, sizeof number);
            }
            size_t step = left < BLOCK_BYTES - filled ? left : BLOCK_BYTES - filled;
            state = extend(state, next, step);
            next += step;
            left -= step;
            filled = (filled + step) % BLOCK_BYTES;
            if (!filled) {
                uint32_t crc = htole32(~state);
                memcpy(out, &crc, sizeof crc);
                out += sizeof crc;
            }
        }
    }
}

static PyObject *block_checksums(PyObject *module, PyObject *args)
{
    PyObject *sequence, *result = NULL;
    const char *prefix;
    Py_ssize_t prefix_size, held = 0, total = 0;
    unsigned int first_block;
    if (!PyArg_ParseTuple(args, "Oy#I", &sequence, &prefix, &prefix_size, &first_block))
        return NULL;
    PyObject *buffers = PySequence_Tuple(sequence);
    if (!buffers)
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(buffers);
    Py_buffer *views = PyMem_Calloc((size_t)count + 1, sizeof *views);
    if (!views) {
        PyErr_NoMemory();
        goto done;
    }
    for (; held < count; total += views[held++].len)
        if (PyObject_GetBuffer(PyTuple_GET_ITEM(buffers, held), &views[held], PyBUF_SIMPLE))
            goto done;
    if (total % BLOCK_BYTES) {
        PyErr_SetString(PyExc_ValueError, "the buffers do not add up to whole blocks");
        goto done;
    }
    result = PyBytes_FromStringAndSize(NULL, total / BLOCK_BYTES * 4);
    if (!result)
        goto done;
    char *out = PyBytes_AS_STRING(result);
    uint32_t seed = extend(~0u, prefix, (size_t)prefix_size);
    PyThreadState *unlocked = total >= UNLOCK_BYTES ? PyEval_SaveThread() : NULL;
    sum_blocks(views, count, seed, first_block, out);
    if (unlocked)
        PyEval_RestoreThread(unlocked);
done:
    while (held)
        PyBuffer_Release(&views[--held]);
    PyMem_Free(views);
    Py_DECREF(buffers);
    return result;
}

/* Returns a new reference: the range's bytes, or None if a block does not match its checksum. */
static PyObject *checked_range(struct range range, PyObject *prefix, char *blocks,
                               const char *stored, int mutable)
{
    char *prefix_bytes;
    Py_ssize_t prefix_size;
    if (!prefix || PyBytes_AsStringAndSize(prefix, &prefix_bytes, &prefix_size))
        return NULL;
    uint32_t seed = extend(~0u, prefix_bytes, (size_t)prefix_size);
    for (uint32_t i = 0; i < blocks_of(range); i++) {
        char actual[CHECKSUM_BYTES];
        Py_buffer block = {.buf = blocks + (size_t)i * BLOCK_BYTES, .len = BLOCK_BYTES};
        sum_blocks(&block, 1, seed, first_block_of(range) + i, actual);
        if (memcmp(actual, stored + (size_t)i * CHECKSUM_BYTES, CHECKSUM_BYTES))
            Py_RETURN_NONE;
    }
    const char *start = blocks + range.offset % BLOCK_BYTES;
    return (mutable ? PyByteArray_FromStringAndSize : PyBytes_FromStringAndSize)(start, range.length);
}

static PyObject *checked_ranges(PyObject *module, PyObject *args)
{
    Py_buffer blocks, ranges;
    const char *stored;
    Py_ssize_t stored_size;
    PyObject *prefixes;
    int mutable;
    if (!PyArg_ParseTuple(args, "y*y#y*O!p", &blocks, &stored, &stored_size, &ranges, &PyList_Type,
                          &prefixes, &mutable))
        return NULL;
    size_t count = (size_t)ranges.len / sizeof(struct range), at = 0;
    size_t held = Py_MIN((size_t)blocks.len / BLOCK_BYTES, (size_t)stored_size / CHECKSUM_BYTES);
    PyObject *found = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; found && i < count; i++) {
        struct range range = range_at(ranges.buf, i);
        PyObject *data = at + blocks_of(range) > held
                             ? Py_NewRef(Py_None)
                             : checked_range(range, PyList_GetItem(prefixes, range.key),
                                             (char *)blocks.buf + at * BLOCK_BYTES,
                                             stored + at * CHECKSUM_BYTES, mutable);
        if (data)
            PyList_SET_ITEM(found, i, data);
        else
            Py_CLEAR(found);
        at += blocks_of(range);
    }
    PyBuffer_Release(&blocks);
    PyBuffer_Release(&ranges);
    return found;
}

static PyMethodDef methods[] = {
    {"checked_ranges", checked_ranges, METH_VARARGS, NULL},
    {"crc32c", crc32c, METH_VARARGS, NULL},
    {"block_checksums", block_checksums, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_checksum", NULL, 0, methods};

PyMODINIT_FUNC PyInit__checksum(void)
{
    return PyModuleDef_Init(&definition);
}
