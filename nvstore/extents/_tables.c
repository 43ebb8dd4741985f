/* The per-file loops over a FileTable: dealing its parts out to requests, and finding paths. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "ranges.h"

/* As in protocol/tables.py. A part has the shape of a range, with a source in place of a key. */
#define SOURCE_BYTES 18
#define COPY_BYTES 24
#define KEY_BYTES 16
#define MOST_BLOCKS 1024
#define MOST_COPIES 8

struct column {
    const char *data;
    Py_ssize_t size;
};

/* Reads where an item begins and ends in another column, which has `limit` items. */
static int span_at(struct column starts, size_t number, size_t limit, uint32_t span[2])
{
    if (number < (size_t)starts.size / 4 && number + 1 < (size_t)starts.size / 4) {
        memcpy(span, starts.data + number * 4, 8);
        if (span[0] <= span[1] && span[1] <= limit)
            return 0;
    }
    if (!PyErr_Occurred())
        PyErr_SetString(PyExc_IndexError, "a number is outside its table");
    return -1;
}

static int append_new(PyObject *list, PyObject *item)
{
    int failed = !item || PyList_Append(list, item);
    Py_XDECREF(item);
    return failed;
}

static PyObject *sole_parts(PyObject *module, PyObject *args)
{
    struct column starts;
    PyObject *rows;
    if (!PyArg_ParseTuple(args, "y#O!", &starts.data, &starts.size, &PyList_Type, &rows))
        return NULL;
    PyObject *parts = PyList_New(0);
    for (Py_ssize_t i = 0; parts && i < PyList_GET_SIZE(rows); i++) {
        uint32_t span[2];
        if (span_at(starts, PyLong_AsSize_t(PyList_GET_ITEM(rows, i)), UINT32_MAX, span))
            Py_CLEAR(parts);
        else if (span[1] - span[0] != 1) {
            Py_DECREF(parts);
            Py_RETURN_NONE;
        } else if (append_new(parts, PyLong_FromUnsignedLong(span[0])))
            Py_CLEAR(parts);
    }
    return parts;
}

struct request {
    uint64_t device, burden;
    uint32_t size_blocks, last_source;
    PyObject *keys, *prefixes, *sources, *ranges, *slots;
};

struct planner {
    struct column parts, sources, copy_starts, copies;
    PyObject *burden_of;
    PyObject *filling; /* For each device seen, the number of its last request. */
    struct request *requests;
    size_t count;
};

static struct request *begin_request(struct planner *planner, PyObject *device, uint64_t burden)
{
    struct request *request = &planner->requests[planner->count];
    *request = (struct request){
        .device = PyLong_AsUnsignedLongLong(device),
        .burden = burden,
        .keys = PyList_New(0),
        .prefixes = PyList_New(0),
        .sources = PyList_New(0),
        .ranges = PyByteArray_FromStringAndSize(NULL, 0),
        .slots = PyList_New(0),
    };
    PyObject *number = PyLong_FromSize_t(planner->count++);
    if (number)
        PyDict_SetItem(planner->filling, device, number);
    Py_XDECREF(number);
    return PyErr_Occurred() ? NULL : request;
}

/* Returns the request that a device is filling, with room for so many blocks. */
static struct request *request_for(struct planner *planner, uint64_t id, uint32_t size_blocks)
{
    struct request *request = NULL;
    PyObject *device = PyLong_FromUnsignedLongLong(id), *burden = NULL;
    PyObject *number = device ? PyDict_GetItemWithError(planner->filling, device) : NULL;
    if (number) {
        request = &planner->requests[PyLong_AsSize_t(number)];
        if (request->size_blocks + size_blocks > MOST_BLOCKS)
            request = begin_request(planner, device, request->burden);
    } else if (!PyErr_Occurred() && (burden = PyObject_CallOneArg(planner->burden_of, device))) {
        uint64_t first = burden == Py_None ? UINT64_MAX : PyLong_AsUnsignedLongLong(burden);
        request = begin_request(planner, device, first);
    }
    Py_XDECREF(burden);
    Py_XDECREF(device);
    return request;
}

static int add_key(struct planner *planner, struct request *request, uint32_t source, const char *key)
{
    const char *prefix = planner->sources.data + (size_t)source * SOURCE_BYTES;
    request->last_source = source;
    return append_new(request->keys, PyBytes_FromStringAndSize(key, KEY_BYTES)) ||
           append_new(request->prefixes, PyBytes_FromStringAndSize(prefix, SOURCE_BYTES)) ||
           append_new(request->sources, PyLong_FromUnsignedLong(source));
}

static int has_key(const struct request *request, uint32_t source)
{
    return request->size_blocks && request->last_source == source;
}

static int deal(struct planner *planner, struct range part, Py_ssize_t slot)
{
    uint32_t span[2], source = part.key, size_blocks = blocks_of(part);
    if (source >= (size_t)planner->sources.size / SOURCE_BYTES || size_blocks > MOST_BLOCKS) {
        PyErr_SetString(PyExc_IndexError, "a part is outside its table");
        return -1;
    }
    if (span_at(planner->copy_starts, source, (size_t)planner->copies.size / COPY_BYTES, span))
        return -1;
    struct request *best = NULL;
    const char *best_copy = NULL;
    for (uint32_t number = span[0]; number < span[1] && number - span[0] < MOST_COPIES; number++) {
        const char *copy = planner->copies.data + (size_t)number * COPY_BYTES;
        uint64_t device;
        memcpy(&device, copy, sizeof device);
        struct request *request = request_for(planner, device, 0);
        if (!request)
            return -1;
        /* Neighbours stay on one device, which can read them as one. */
        int stays = has_key(request, source) && request->size_blocks + size_blocks <= MOST_BLOCKS;
        if (stays || request->burden < (best ? best->burden : UINT64_MAX))
            best = request, best_copy = copy;
        if (stays)
            break;
    }
    if (!best)
        return 0;
    if (best->size_blocks + size_blocks > MOST_BLOCKS &&
        !(best = request_for(planner, best->device, size_blocks)))
        return -1;
    if (!has_key(best, source) && add_key(planner, best, source, best_copy + sizeof best->device))
        return -1;
    part.key = (uint32_t)PyList_GET_SIZE(best->keys) - 1;
    Py_ssize_t filled = PyByteArray_GET_SIZE(best->ranges);
    if (PyByteArray_Resize(best->ranges, filled + (Py_ssize_t)sizeof part))
        return -1;
    memcpy(PyByteArray_AS_STRING(best->ranges) + filled, &part, sizeof part);
    best->size_blocks += size_blocks;
    best->burden += size_blocks;
    return append_new(best->slots, PyLong_FromSsize_t(slot));
}

static PyObject *plan(PyObject *module, PyObject *args)
{
    struct planner planner = {0};
    PyObject *wanted, *result = NULL;
    Py_buffer copies; /* Of an index, a bytearray. */
    if (!PyArg_ParseTuple(args, "y#y#y#y*O!O", &planner.parts.data, &planner.parts.size,
                          &planner.sources.data, &planner.sources.size, &planner.copy_starts.data,
                          &planner.copy_starts.size, &copies, &PyList_Type, &wanted,
                          &planner.burden_of))
        return NULL;
    planner.copies = (struct column){copies.buf, copies.len};
    size_t room = 0;
    if (!(planner.filling = PyDict_New()))
        goto done;
    for (Py_ssize_t slot = 0; slot < PyList_GET_SIZE(wanted); slot++) {
        size_t number = PyLong_AsSize_t(PyList_GET_ITEM(wanted, slot));
        if (number >= (size_t)planner.parts.size / sizeof(struct range)) {
            PyErr_SetString(PyExc_IndexError, "a part is outside its table");
            goto done;
        }
        if (planner.count + MOST_COPIES + 1 > room) {
            room = 2 * (room + MOST_COPIES + 1);
            void *grown = PyMem_Realloc(planner.requests, room * sizeof *planner.requests);
            if (!grown) {
                PyErr_NoMemory();
                goto done;
            }
            planner.requests = grown;
        }
        if (deal(&planner, range_at(planner.parts.data, number), slot))
            goto done;
    }
    result = PyList_New(0);
done:
    for (size_t i = 0; i < planner.count; i++) {
        struct request one = planner.requests[i];
        if (result && one.size_blocks &&
            append_new(result, Py_BuildValue("KOOOOIO", (unsigned long long)one.device, one.keys,
                                             one.prefixes, one.sources, one.ranges,
                                             one.size_blocks, one.slots)))
            Py_CLEAR(result);
        PyObject *held[] = {one.keys, one.prefixes, one.sources, one.ranges, one.slots};
        for (size_t n = 0; n < Py_ARRAY_LENGTH(held); n++)
            Py_XDECREF(held[n]);
    }
    PyMem_Free(planner.requests);
    Py_XDECREF(planner.filling);
    PyBuffer_Release(&copies);
    return result;
}

static int compare(const char *left, size_t left_size, const char *right, size_t right_size)
{
    int order = memcmp(left, right, Py_MIN(left_size, right_size));
    return order ? order : (left_size > right_size) - (left_size < right_size);
}

static PyObject *search(PyObject *module, PyObject *args)
{
    struct column paths, wanted;
    Py_buffer starts;
    if (!PyArg_ParseTuple(args, "y#y*y#", &paths.data, &paths.size, &starts, &wanted.data,
                          &wanted.size))
        return NULL;
    Py_ssize_t low = 0, high = starts.len / 8 - 1, found = -1;
    while (low < high && found < 0) {
        Py_ssize_t middle = low + (high - low) / 2;
        uint64_t span[2];
        memcpy(span, (char *)starts.buf + middle * 8, sizeof span);
        if (span[0] > span[1] || span[1] > (uint64_t)paths.size)
            break;
        int order = compare(paths.data + span[0], span[1] - span[0], wanted.data, (size_t)wanted.size);
        if (order < 0)
            low = middle + 1;
        else if (order > 0)
            high = middle;
        else
            found = middle;
    }
    PyBuffer_Release(&starts);
    return PyLong_FromSsize_t(found);
}

static PyMethodDef methods[] = {
    {"sole_parts", sole_parts, METH_VARARGS, NULL},
    {"plan", plan, METH_VARARGS, NULL},
    {"search", search, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_tables", NULL, 0, methods};

PyMODINIT_FUNC PyInit__tables(void)
{
    return PyModuleDef_Init(&definition);
}
