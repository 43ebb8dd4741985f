/* CRC32C through ISA-L, over data that may be scattered in memory. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <endian.h>
#include <isa-l/crc.h>
#include <stdint.h>
#include <string.h>

#define BLOCK_BYTES 4096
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

static PyMethodDef methods[] = {
    {"crc32c", crc32c, METH_VARARGS, NULL},
    {"block_checksums", block_checksums, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_checksum", NULL, 0, methods};

PyMODINIT_FUNC PyInit__checksum(void)
{
    return PyModuleDef_Init(&definition);
}
